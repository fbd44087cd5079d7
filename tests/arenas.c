/* Preloaded by the Makefile, this makes Python take its arenas and its frame stack from malloc.
 *
 * Python maps each of them anew. In the deep recursion of an export, that is a system call and a page fault for many
 * of the function calls, and no arena can lie in a huge page.
 */
#include <stdlib.h>

struct allocator {
    void *context;
    void *(*take)(void *, size_t);
    void (*give_back)(void *, void *, size_t);
};

/* Null in any program but Python. */
void PyObject_SetArenaAllocator(struct allocator *) __attribute__((weak));

static void *take(void *context, size_t size) { return malloc(size); }

static void give_back(void *context, void *memory, size_t size) { free(memory); }

__attribute__((constructor)) static void install(void) {
    if (PyObject_SetArenaAllocator)
        PyObject_SetArenaAllocator(&(struct allocator){NULL, take, give_back});
}
