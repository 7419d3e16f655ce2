/* Messages that differ from a known one only in a number and in some bytes. See patterns.py. */
#include "module.h"

/* To be recognised. The number takes one byte here, and as many as it needs in a match. */
struct pattern {
  const unsigned char *known;
  Py_ssize_t size, number_at, bytes_at, bytes_size;
};
#define PATTERN_FORMAT "(y#nnn)"
#define PATTERN_FIELDS(p) &(p).known, &(p).size, &(p).number_at, &(p).bytes_at, &(p).bytes_size

#define LARGEST_ID (UINT64_C(1) << 62)

/* Reads one of msgpack's unsigned integers, which is exactly `size` bytes long. */
static inline bool read_id(const unsigned char *at, size_t size, uint64_t *id) {
  static const unsigned char marks[] = {[2] = 0xcc, [3] = 0xcd, [5] = 0xce, [9] = 0xcf};
  if (size == 1) {
    *id = *at < 0x80 ? *at : 0;
  } else {
    if (size >= sizeof marks || !marks[size] || *at != marks[size]) return false;
    *id = 0;
    for (size_t i = 1; i < size; i++) *id = *id << 8 | at[i];
  }
  return *id >= 1 && *id <= LARGEST_ID;
}

/* The message's own bytes and number, or NULL if anything else differs. */
static inline const unsigned char *pattern_match(const struct pattern *pattern,
                                                 const unsigned char *message, size_t size,
                                                 uint64_t *number) {
  if (size < (size_t)pattern->size) return NULL;
  size_t longer = size - pattern->size;
  const unsigned char *known = pattern->known, *shifted = message + longer;
  size_t middle = pattern->number_at + 1, end = pattern->bytes_at + pattern->bytes_size;
  if (!read_id(message + pattern->number_at, longer + 1, number) ||
      memcmp(message, known, pattern->number_at) ||
      memcmp(shifted + middle, known + middle, pattern->bytes_at - middle) ||
      memcmp(shifted + end, known + end, pattern->size - end))
    return NULL;
  return shifted + pattern->bytes_at;
}

/* Fills a wide hole of a message that is to be sent. */
static inline void put_big_endian(unsigned char *at, uint64_t value) {
  for (int i = 0; i < 8; i++) at[i] = (unsigned char)(value >> (56 - 8 * i));
}
