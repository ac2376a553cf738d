/* Fields, buffers and descriptor passing, shared by every mode. Integers are little-endian. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MAX_PASSED_FDS 64

/* Whether the kernel is gVisor, which lacks some of Linux. */
extern bool in_gvisor;

struct bytes {
    const char *data;
    size_t size;
};

/* Reading past the end sets `bad` and yields zeros, so a caller checks once, after its last field. */
struct reader {
    const char *at;
    size_t left;
    bool bad;
};

struct reader reader_of(struct bytes bytes);
uint32_t get_u32(struct reader *reader);
uint64_t get_u64(struct reader *reader);
struct bytes get_bytes(struct reader *reader);
struct bytes get_rest(struct reader *reader);
/* A string travels as bytes that end in NUL. */
const char *get_string(struct reader *reader);

/* A queue of bytes. It holds no memory while empty, which keeps an idle sandbox small. */
struct buffer {
    char *base;
    size_t start, size, capacity;
};

static inline char *buffer_data(const struct buffer *buffer) {
    return buffer->base ? buffer->base + buffer->start : NULL;
}
void buffer_add(struct buffer *buffer, const void *data, size_t size);
void buffer_drop(struct buffer *buffer, size_t size);

int write_all(int fd, const void *data, size_t size);
/* Returns how much was read, which is less than `size` only at the end of the input. */
ssize_t read_all(int fd, void *data, size_t size);
int write_file(int dir, const char *path, const void *data, size_t size);
/* Reads a small file as a string. */
int read_file(int dir, const char *path, char *text, size_t capacity);

int send_fds(int socket, struct bytes message, const int *fds, size_t count);
ssize_t receive_fds(int socket, void *data, size_t capacity, int *fds, size_t *count);
ssize_t receive_fds_with(int flags, int socket, void *data, size_t capacity, int *fds, size_t *count);
/* Closes every descriptor from 3 up that is not in `keep`. */
int close_others(const int *keep, size_t count);
/* Moves fds[i] to descriptor i, to be inherited over exec, and closes all the rest. */
int arrange_fds(const int *fds, size_t count);

uint64_t now_ns(void);
/* The poll timeout that ends at `deadline`; 0 stands for no deadline. */
int timeout_until(uint64_t deadline);
static inline uint64_t earlier(uint64_t a, uint64_t b) { return !a || (b && b < a) ? b : a; }
_Noreturn void die(const char *what);
