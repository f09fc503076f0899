// Preloaded into a process, it makes the nth call on a file go wrong, in RocksDB as in Python.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { NOTHING, KILL, INTERRUPT, ERROR, LASTING_ERROR, MANIFEST_ERROR };
static _Atomic int calls, fault, at, link_error;

// Returns how many calls there were since it was last armed.
int arm(int new_fault, int new_at) {
    fault = new_fault;
    at = new_at;
    return atomic_exchange(&calls, 0);
}

void refuse_links(int error) { link_error = error; }

static int fails(void) {
    int call = calls++;
    if (call == at && (fault == KILL || fault == INTERRUPT)) {
        kill(getpid(), fault == KILL ? SIGKILL : SIGINT);
        usleep(60000);  // so that the main thread notices before the work goes on
    }
    if ((fault == ERROR && call == at) || (fault == LASTING_ERROR && call >= at))
        return errno = at % 2 ? ENOSPC : EIO;
    return 0;
}

static int is_file(int descriptor) {
    struct stat found;
    return descriptor > 2 && !fstat(descriptor, &found) && S_ISREG(found.st_mode);
}

// The first sync of a MANIFEST from the nth call on. What was written to it then stays there.
static int fails_to_sync(int descriptor) {
    char link[64], path[4096] = "";
    if (fails()) return 1;
    if (fault != MANIFEST_ERROR || calls <= at) return 0;
    sprintf(link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) < 0 || !strstr(path, "/MANIFEST")) return 0;
    fault = NOTHING;
    return errno = EIO;
}

#define WRAP(type, name, parameters, arguments, failing, failure) \
    type name parameters {                                        \
        type (*real) parameters = dlsym(RTLD_NEXT, #name);        \
        return (failing) ? failure : real arguments;              \
    }

WRAP(int, fsync, (int d), (d), fails_to_sync(d), -1)
WRAP(int, fdatasync, (int d), (d), fails_to_sync(d), -1)
WRAP(int, rename, (const char *a, const char *b), (a, b), fails(), -1)
WRAP(int, unlink, (const char *a), (a), fails(), -1)
WRAP(int, mkdir, (const char *a, mode_t m), (a, m), fails(), -1)
WRAP(DIR *, opendir, (const char *a), (a), fails(), NULL)
WRAP(int, link, (const char *a, const char *b), (a, b), fails() || (errno = link_error), -1)
WRAP(ssize_t, write, (int d, const void *b, size_t n), (d, b, n), is_file(d) && fails(), -1)
WRAP(ssize_t, pwrite, (int d, const void *b, size_t n, off_t o), (d, b, n, o), fails(), -1)
WRAP(ssize_t, pread, (int d, void *b, size_t n, off_t o), (d, b, n, o), fails(), -1)
WRAP(ssize_t, sendfile64, (int a, int b, off_t *o, size_t n), (a, b, o, n), fails(), -1)

#define WRAP_OPEN(name)                                                \
    int name(const char *path, int flags, ...) {                       \
        int (*real)(const char *, int, ...) = dlsym(RTLD_NEXT, #name); \
        va_list rest;                                                  \
        va_start(rest, flags);                                         \
        int mode = va_arg(rest, int);                                  \
        va_end(rest);                                                  \
        return fails() ? -1 : real(path, flags, mode);                 \
    }

WRAP_OPEN(open)
WRAP_OPEN(open64)
