/*
 * gVisor before November 2023, which is what Debian 12 has, refuses AT_NO_AUTOMOUNT. That breaks `ls` and `stat`
 * from coreutils 9 on. Under such a release every dynamic program loads this, which leaves the flag out.
 *
 * It links against nothing: the program that loads it supplies libc.
 */
#include <sys/syscall.h>

#define NO_AUTOMOUNT 0x800
#define EXPORTED __attribute__((visibility("default")))

long syscall(long number, ...);

EXPORTED int statx(int dir, const char *path, int flags, unsigned mask, void *info) {
    return syscall(SYS_statx, dir, path, flags & ~NO_AUTOMOUNT, mask, info);
}

/* On 64-bit machines the C library's struct stat is the kernel's. */
EXPORTED int fstatat(int dir, const char *path, void *info, int flags) {
    return syscall(SYS_newfstatat, dir, path, info, flags & ~NO_AUTOMOUNT);
}

EXPORTED int fstatat64(int dir, const char *path, void *info, int flags) __attribute__((alias("fstatat")));
