/* A hash table from numbers to pointers that are not NULL. Zeroed, it is empty. */
#ifndef WORKER_TABLE_H
#define WORKER_TABLE_H

#include <stddef.h>
#include <stdint.h>

enum { TABLE_LEAST_ROOM = 8 };

struct table_entry {
  uint64_t key;
  void *value;
};

struct table {
  struct table_entry *entries;
  size_t count, room; /* `room` is 0 or a power of two */
};

/* The body must not change the table. */
#define TABLE_FOR_EACH(type, each, table) \
  for (size_t each##_index = 0; each##_index < (table)->room; each##_index++) \
    for (type *each = (table)->entries[each##_index].value; each; each = NULL)

/* Starts to fetch the whole of a table of the least size. */
static inline void table_prefetch(const struct table *table) {
  for (size_t at = 0; at < table->room && at < TABLE_LEAST_ROOM; at += 64 / sizeof *table->entries)
    __builtin_prefetch(&table->entries[at]);
}

void *table_get(const struct table *table, uint64_t key);
void table_put(struct table *table, uint64_t key, void *value);
void table_remove(struct table *table, uint64_t key);
void table_clear(struct table *table);

#endif
