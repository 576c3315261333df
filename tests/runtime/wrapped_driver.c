/* The driver in the file INNER, as it would be if built for release 0.1.0. It says which devices
 * are opened, and unless DEVICES is 0 it asks for that many. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <tenon/driver.h>
#include <unistd.h>

/* Two words and 29 functions. A number, so that no change to the header can move it. */
enum { kReleasedTableBytes = 248 };
_Static_assert(offsetof(TenonDriver, communicator_destroy) + sizeof(void*) == kReleasedTableBytes,
               "The table may grow only at its end.");

static const TenonDriver* inner;

static TenonStatus Count(int32_t wanted, int32_t* count) {
  return inner->device_count(DEVICES ? DEVICES : wanted, count);
}

static TenonStatus Open(int32_t ordinal, TenonDevice** device) {
  dprintf(STDERR_FILENO, "opened device %d\n", ordinal);
  return inner->device_open(ordinal, device);
}

/* The table ends where a page that cannot be read begins, so a look at any later entry crashes. */
const TenonDriver* TenonGetDriver(void) {
  static TenonDriver* table;
  if (table != NULL) return table;
  inner = ((TenonGetDriverFunction)dlsym(dlopen(INNER, RTLD_NOW), "TenonGetDriver"))();
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char* pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(pages + page, page, PROT_NONE);
  table = memcpy(pages + page - kReleasedTableBytes, inner, kReleasedTableBytes);
  table->struct_size = kReleasedTableBytes;
  table->device_count = Count;
  table->device_open = Open;
  return table;
}
