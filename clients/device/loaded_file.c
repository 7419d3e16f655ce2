#include "loaded_file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

typedef char block __attribute__((vector_size(16), aligned(1), may_alias));

/* Whether, at any of a block's positions, both the first and the last byte of `wanted` match. */
static bool may_start_in_block(const char *start, const char *wanted, size_t length) {
  typedef uint64_t halves __attribute__((vector_size(sizeof(block))));
  const block *firsts = (const block *)start, *lasts = (const block *)(start + length - 1);
  halves matches = (halves)((*firsts == wanted[0]) & (*lasts == wanted[length - 1]));
  return matches[0] | matches[1];
}

/* AddressSanitizer replaces memmem with one that ends the program if the text spans the padding
 * between its variables, as a whole segment does. */
const char *find_text(struct text text, const char *wanted) {
  size_t length = strlen(wanted);
  for (size_t at = 0; at + length <= text.size; at++) {
    while (at + sizeof(block) + length <= text.size &&
           !may_start_in_block(text.start + at, wanted, length))
      at += sizeof(block);
    size_t matched = 0;
    while (matched < length && text.start[at + matched] == wanted[matched]) matched++;
    if (matched == length) return text.start + at;
  }
  return NULL;
}

struct text dynamic_names(const struct dl_phdr_info *file) {
  uintptr_t names = 0, size = 0;
  for (const ElfW(Phdr) *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum;
       part++) {
    if (part->p_type != PT_DYNAMIC) continue;
    for (const ElfW(Dyn) *tag = (void *)(file->dlpi_addr + part->p_vaddr); tag->d_tag; tag++) {
      if (tag->d_tag == DT_STRTAB) names = tag->d_un.d_ptr;
      if (tag->d_tag == DT_STRSZ) size = tag->d_un.d_val;
    }
  }
  /* The loader relocates this entry only where the section is writable. */
  if (names && names < file->dlpi_addr) names += file->dlpi_addr;
  return (struct text){(const char *)names, names ? size : 0};
}

static bool read_at(int descriptor, void *into, size_t size, uint64_t offset) {
  return pread(descriptor, into, size, (off_t)offset) == (ssize_t)size;
}

static bool find_section(int descriptor, const char *name, ElfW(Shdr) *section) {
  ElfW(Ehdr) header;
  ElfW(Shdr) names;
  char found[strlen(name) + 1];
  if (!read_at(descriptor, &header, sizeof header, 0) ||
      !read_at(descriptor, &names, sizeof names, header.e_shoff + header.e_shstrndx * sizeof names))
    return false;
  for (size_t i = 0; i < header.e_shnum; i++)
    if (read_at(descriptor, section, sizeof *section, header.e_shoff + i * sizeof *section) &&
        read_at(descriptor, found, sizeof found, names.sh_offset + section->sh_name) &&
        !memcmp(found, name, sizeof found))
      return true;
  return false;
}

bool is_loaded(const struct dl_phdr_info *file, uintptr_t address, size_t size) {
  for (const ElfW(Phdr) *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum;
       part++) {
    uintptr_t offset = address - (file->dlpi_addr + part->p_vaddr);
    if (part->p_type == PT_LOAD && offset < part->p_memsz && size <= part->p_memsz - offset)
      return true;
  }
  return false;
}

/* The table of sections is not loaded, so it is read from the file, which may have been rebuilt. */
struct text loaded_section(const struct dl_phdr_info *file, const char *name) {
  const char *path = *file->dlpi_name ? file->dlpi_name : "/proc/self/exe";
  int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return (struct text){0};
  ElfW(Shdr) section;
  bool found = find_section(descriptor, name, &section) && section.sh_flags & SHF_ALLOC &&
               is_loaded(file, file->dlpi_addr + section.sh_addr, section.sh_size);
  close(descriptor);
  if (!found) return (struct text){0};
  return (struct text){(const char *)(file->dlpi_addr + section.sh_addr), section.sh_size};
}

const char *file_name(const struct dl_phdr_info *file) {
  return *file->dlpi_name ? file->dlpi_name : program_invocation_name;
}

bool registers_gcc_images(const struct dl_phdr_info *file) {
  struct text names = dynamic_names(file);
  /* The second name is there only in a libgomp. */
  return find_text(names, "GOMP_offload_register") && !find_text(names, "GOMP_PLUGIN_fatal");
}
