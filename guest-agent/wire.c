#include "wire.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

bool in_gvisor;

struct reader reader_of(struct bytes bytes) { return (struct reader){bytes.data, bytes.size, false}; }

static const char *take(struct reader *reader, size_t size) {
    if (reader->bad || size > reader->left) {
        reader->bad = true;
        return NULL;
    }
    const char *at = reader->at;
    if (size) reader->at += size;
    reader->left -= size;
    return at;
}

uint32_t get_u32(struct reader *reader) {
    uint32_t value = 0;
    const char *at = take(reader, sizeof value);
    if (at) memcpy(&value, at, sizeof value);
    return value;
}

uint64_t get_u64(struct reader *reader) {
    uint64_t low = get_u32(reader);
    return low | (uint64_t)get_u32(reader) << 32;
}

struct bytes get_bytes(struct reader *reader) {
    size_t size = get_u32(reader);
    const char *at = take(reader, size);
    return at ? (struct bytes){at, size} : (struct bytes){"", 0};
}

struct bytes get_rest(struct reader *reader) {
    size_t size = reader->left;
    const char *at = take(reader, size);
    return at ? (struct bytes){at, size} : (struct bytes){"", 0};
}

const char *get_string(struct reader *reader) {
    struct bytes text = get_bytes(reader);
    if (text.size && !text.data[text.size - 1]) return text.data;
    reader->bad = true;
    return "";
}

void buffer_add(struct buffer *buffer, const void *data, size_t size) {
    if (!size) return;
    size_t needed = buffer->size + size;
    if (buffer->start + needed > buffer->capacity) {
        if (buffer->start) memmove(buffer->base, buffer_data(buffer), buffer->size);
        buffer->start = 0;
        /* Slack of a half keeps the moves above to a constant cost per byte. */
        if (needed + needed / 2 > buffer->capacity) {
            buffer->capacity = needed < 128 ? 256 : needed * 2;
            if (!(buffer->base = realloc(buffer->base, buffer->capacity))) die("realloc");
        }
    }
    memcpy(buffer->base + buffer->start + buffer->size, data, size);
    buffer->size = needed;
}

void buffer_drop(struct buffer *buffer, size_t size) {
    if (size < buffer->size) {
        buffer->start += size;
        buffer->size -= size;
    } else {
        free(buffer->base);
        *buffer = (struct buffer){0};
    }
}

int write_all(int fd, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = write(fd, (const char *)data + done, size - done);
        if (count < 0 && errno != EINTR) return -1;
        if (count > 0) done += count;
    }
    return 0;
}

ssize_t read_all(int fd, void *data, size_t size) {
    size_t done = 0;
    while (done < size) {
        ssize_t count = read(fd, (char *)data + done, size - done);
        if (count < 0 && errno != EINTR) return -1;
        if (count == 0) break;
        if (count > 0) done += count;
    }
    return done;
}

static int close_keeping_errno(int fd, int result) {
    int error = errno;
    close(fd);
    errno = error;
    return result;
}

int write_file(int dir, const char *path, const void *data, size_t size) {
    int fd = openat(dir, path, O_WRONLY | O_CLOEXEC);
    return fd < 0 ? -1 : close_keeping_errno(fd, write_all(fd, data, size));
}

int read_file(int dir, const char *path, char *text, size_t capacity) {
    int fd = openat(dir, path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return -1;
    ssize_t size = read(fd, text, capacity - 1);
    if (size >= 0) text[size] = 0;
    return close_keeping_errno(fd, size < 0 ? -1 : 0);
}

union rights {
    struct cmsghdr header;
    char space[CMSG_SPACE(MAX_PASSED_FDS * sizeof(int))];
};

int send_fds(int socket, struct bytes message, const int *fds, size_t count) {
    union rights rights = {.space = {0}};
    rights.header.cmsg_level = SOL_SOCKET;
    rights.header.cmsg_type = SCM_RIGHTS;
    rights.header.cmsg_len = CMSG_LEN(count * sizeof *fds);
    memcpy(CMSG_DATA(&rights.header), fds, count * sizeof *fds);
    struct iovec part = {(void *)message.data, message.size};
    struct msghdr header = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = &rights,
                            .msg_controllen = CMSG_SPACE(count * sizeof *fds)};
    return sendmsg(socket, &header, MSG_NOSIGNAL) < 0 ? -1 : 0;
}

ssize_t receive_fds(int socket, void *data, size_t capacity, int *fds, size_t *count) {
    return receive_fds_with(0, socket, data, capacity, fds, count);
}

ssize_t receive_fds_with(int flags, int socket, void *data, size_t capacity, int *fds, size_t *count) {
    union rights rights;
    struct iovec part = {data, capacity};
    struct msghdr header = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = &rights,
                            .msg_controllen = sizeof rights};
    ssize_t size = recvmsg(socket, &header, flags | MSG_CMSG_CLOEXEC);
    *count = 0;
    if (size >= 0 && header.msg_controllen >= sizeof rights.header && rights.header.cmsg_type == SCM_RIGHTS) {
        *count = (rights.header.cmsg_len - CMSG_LEN(0)) / sizeof *fds;
        memcpy(fds, CMSG_DATA(&rights.header), *count * sizeof *fds);
    }
    return size;
}

int close_others(const int *keep, size_t count) {
    for (unsigned from = 3;;) {
        unsigned next = INT_MAX; /* gVisor refuses more. */
        for (size_t i = 0; i < count; i++)
            if (keep[i] >= (int)from && (unsigned)keep[i] < next) next = keep[i];
        if (next > from && syscall(SYS_close_range, from, next - 1, 0) < 0) return -1;
        if (next == INT_MAX) return 0;
        from = next + 1;
    }
}

int arrange_fds(const int *fds, size_t count) {
    int safe[MAX_PASSED_FDS];
    for (size_t i = 0; i < count; i++)
        if ((safe[i] = fds[i] >= (int)count ? fds[i] : fcntl(fds[i], F_DUPFD, (int)count)) < 0) return -1;
    for (size_t i = 0; i < count; i++)
        if (dup2(safe[i], i) < 0) return -1;
    return syscall(SYS_close_range, count, INT_MAX, 0);
}

uint64_t now_ns(void) {
    struct timespec now;
    if (clock_gettime(CLOCK_MONOTONIC, &now) < 0) die("clock_gettime");
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

int timeout_until(uint64_t deadline) {
    if (!deadline) return -1;
    uint64_t now = now_ns();
    uint64_t ms = deadline > now ? (deadline - now + 999999) / 1000000 : 0;
    return ms > INT_MAX ? INT_MAX : (int)ms;
}

void die(const char *what) {
    dprintf(2, "rollbox-agent: %s: %s\n", what, strerror(errno));
    _exit(125);
}
