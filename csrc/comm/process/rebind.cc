#include "comm/process/rebind.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <span>

#include "comm/shm/descriptor.h"

namespace xla_coll::comm {

// NOLINTBEGIN(performance-no-int-to-ptr): ELF holds addresses as integers
namespace {

link_map* ImageOf(void* library) {
  link_map* image = nullptr;
  CheckSystem(dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&image)), "dlinfo");
  return image;
}

// The loader makes these pages read-only. They hold data, so writable is all they need be.
void Overwrite(uintptr_t slot, void* value) {
  const auto page = static_cast<uintptr_t>(getpagesize());
  CheckSystem(mprotect(reinterpret_cast<void*>(slot / page * page), page, PROT_READ | PROT_WRITE),
              "mprotect");
  *reinterpret_cast<void**>(slot) = value;
}

}  // namespace

void Rebind(void* library, std::string_view symbol, void* replacement) {
  const link_map* image = ImageOf(library);
  std::map<Elf64_Sxword, Elf64_Xword> dynamic;
  for (const Elf64_Dyn* entry = image->l_ld; entry->d_tag != DT_NULL; ++entry) {
    dynamic[entry->d_tag] = entry->d_un.d_val;
  }
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(dynamic[DT_SYMTAB]);
  const auto* names = reinterpret_cast<const char*>(dynamic[DT_STRTAB]);

  const auto table = [&](Elf64_Sxword start, Elf64_Sxword bytes) {
    return std::span(reinterpret_cast<const Elf64_Rela*>(dynamic[start]),
                     dynamic[bytes] / sizeof(Elf64_Rela));
  };
  // The many relative relocations come first, and name no symbol.
  for (const auto relocations :
       {table(DT_JMPREL, DT_PLTRELSZ), table(DT_RELA, DT_RELASZ).subspan(dynamic[DT_RELACOUNT])}) {
    for (const Elf64_Rela& relocation : relocations) {
      const auto index = ELF64_R_SYM(relocation.r_info);
      if (index == 0 || symbol != names + symbols[index].st_name) continue;
      Overwrite(image->l_addr + relocation.r_offset, replacement);
    }
  }
}

void SkipDestructors(void* library) {
  for (Elf64_Dyn* entry = ImageOf(library)->l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag != DT_FINI_ARRAYSZ) continue;
    Overwrite(reinterpret_cast<uintptr_t>(&entry->d_un), nullptr);
  }
}
// NOLINTEND(performance-no-int-to-ptr)

}  // namespace xla_coll::comm
