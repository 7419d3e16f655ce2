/* Open addressing with linear probing. */
#include "table.h"

#include "memory.h"

enum { ROOM_NEVER_GIVEN_BACK = 256 };

/* Clients choose the keys. The table's address, which they can't know, keeps them from choosing
 * keys that collide. */
static size_t home(const struct table *table, uint64_t key) {
  uint64_t mixed = (key ^ (uintptr_t)table->entries) * UINT64_C(0x9e3779b97f4a7c15);
  mixed = (mixed ^ mixed >> 32) * UINT64_C(0xd6e8feb86659fd93);
  return (mixed >> 32) & (table->room - 1);
}

/* The key's entry, or the empty one where it would go. */
static struct table_entry *find(const struct table *table, uint64_t key) {
  size_t index = home(table, key);
  while (table->entries[index].value && table->entries[index].key != key)
    index = (index + 1) & (table->room - 1);
  return &table->entries[index];
}

static void resize(struct table *table, size_t room) {
  struct table old = *table;
  table->entries = allocate_zeroed(room * sizeof *table->entries);
  table->room = room;
  for (size_t index = 0; index < old.room; index++)
    if (old.entries[index].value) *find(table, old.entries[index].key) = old.entries[index];
  free(old.entries);
}

void *table_get(const struct table *table, uint64_t key) {
  return table->count ? find(table, key)->value : NULL;
}

void table_put(struct table *table, uint64_t key, void *value) {
  if (2 * table->count >= table->room) resize(table, MAX(2 * table->room, TABLE_LEAST_ROOM));
  struct table_entry *entry = find(table, key);
  table->count += !entry->value;
  *entry = (struct table_entry){key, value};
}

void table_remove(struct table *table, uint64_t key) {
  struct table_entry *entry = table->count ? find(table, key) : NULL;
  if (!entry || !entry->value) return;
  /* Later entries move into the hole, unless that would put them before their home. */
  size_t mask = table->room - 1, hole = (size_t)(entry - table->entries);
  for (size_t index = (hole + 1) & mask; table->entries[index].value; index = (index + 1) & mask) {
    if (((index - home(table, table->entries[index].key)) & mask) < ((index - hole) & mask))
      continue;
    table->entries[hole] = table->entries[index];
    hole = index;
  }
  table->entries[hole].value = NULL;
  if (16 * --table->count < table->room && table->room > ROOM_NEVER_GIVEN_BACK)
    resize(table, table->room / 4);
}

void table_clear(struct table *table) {
  free(table->entries);
  *table = (struct table){0};
}
