#include "streams.h"

#include <errno.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "agent.h"

char chunk[MAX_CHUNK];
static int drains[512];
size_t drain_count;

void close_fd(int *fd) {
    if (*fd >= 0) close(*fd);
    *fd = -1;
}

void emit(struct job *job, uint32_t type, const void *data, size_t size) {
    struct frame frame = {size, type, job->id};
    buffer_add(&job->log, &frame, sizeof frame);
    buffer_add(&job->log, data, size);
    if (!job->attached) return;
    to_host(&frame, sizeof frame);
    to_host(data, size);
}

bool acknowledge(struct job *job, uint64_t position) {
    if (position < job->log_start || position - job->log_start > job->log.size) return false;
    buffer_drop(&job->log, position - job->log_start);
    job->log_start = position;
    return true;
}

bool accept_input(struct job *job, uint64_t position, struct bytes data) {
    /* The host goes on sending until it hears of the end. */
    if (job->done) return true;
    if (position > job->input_received) return false;
    /* After a reconnection the host sends again all that it was not credited for. */
    uint64_t seen = job->input_received - position;
    if (seen >= data.size) return true;
    if (job->input.size + data.size - seen > WINDOW) return false;
    buffer_add(&job->input, data.data + seen, data.size - seen);
    job->input_received += data.size - seen;
    return true;
}

void feed_input(struct job *job) {
    if (job->done || job->connecting) return;
    if (job->input.size) {
        ssize_t size = write(job->input_fd, buffer_data(&job->input), job->input.size);
        if (size < 0 && errno == EAGAIN) return;
        /* Input that nobody will read is dropped, so that its sender never waits for it. */
        if (size < 0) close_fd(&job->input_fd);
        buffer_drop(&job->input, size < 0 ? job->input.size : (size_t)size);
    }
    uint64_t consumed = job->input_received - job->input.size;
    if (consumed - job->input_credited >= WINDOW / 4) {
        job->input_credited = consumed;
        emit(job, CREDIT, &consumed, sizeof consumed);
    }
    if (job->input_ended && !job->input.size && job->input_fd >= 0) {
        if (job->kind == JOB_PORT) shutdown(job->input_fd, SHUT_WR);
        if (job->flags & WITH_PTY && write(job->input_fd, "\4", 1) < 0 && errno == EAGAIN) return;
        close_fd(&job->input_fd);
    }
}

static void keep_output(struct job *job, int stream, size_t size) {
    struct output *output = &job->outputs[stream];
    size_t head = !job->max_output || size < output->head_left ? size : output->head_left;
    if (head) emit(job, STDOUT + stream, chunk, head);
    if (!job->max_output) return;
    output->head_left -= head;
    buffer_add(&output->tail, chunk + head, size - head);
    if (output->tail.size > job->max_output / 2) {
        buffer_drop(&output->tail, output->tail.size - job->max_output / 2);
        job->exit_flags |= TRUNCATED;
    }
}

/* Returns how much it read. A terminal whose last user has gone gives EIO, which ends it like a pipe. */
static size_t read_some(struct job *job, int stream, size_t most) {
    ssize_t size = read(job->outputs[stream].fd, chunk, most < sizeof chunk ? most : sizeof chunk);
    if (size > 0) keep_output(job, stream, size);
    else if (size == 0 || errno != EAGAIN) close_fd(&job->outputs[stream].fd);
    return size > 0 ? size : 0;
}

void read_output(struct job *job, int stream) { read_some(job, stream, sizeof chunk); }

static void add_drain(int fd) {
    if (drain_count == COUNT(drains)) {
        close(drains[0]);
        memmove(drains, drains + 1, --drain_count * sizeof *drains);
    }
    drains[drain_count++] = fd;
}

void end_streams(struct job *job) {
    close_fd(&job->terminal);
    close_fd(&job->input_fd);
    buffer_drop(&job->input, job->input.size);
    for (int stream = 0; stream < 2; stream++) {
        struct output *output = &job->outputs[stream];
        /* Only what is there now, since a background writer would keep this going. One more read finds the end. */
        int waiting = 4 * MAX_CHUNK;
        if (output->fd >= 0 && !(job->flags & WITH_PTY) && ioctl(output->fd, FIONREAD, &waiting) < 0) waiting = 0;
        for (size_t left = waiting + 1, size = 1; output->fd >= 0 && left && size; left -= size)
            size = read_some(job, stream, left);
        if (output->fd >= 0) add_drain(output->fd);
        output->fd = -1;
        while (output->tail.size) {
            size_t size = output->tail.size < MAX_CHUNK ? output->tail.size : MAX_CHUNK;
            emit(job, STDOUT + stream, buffer_data(&output->tail), size);
            buffer_drop(&output->tail, size);
        }
    }
}

void watch_drains(struct pollfd *watched) {
    for (size_t i = 0; i < drain_count; i++) watched[i] = (struct pollfd){drains[i], POLLIN, 0};
}

void serve_drains(const struct pollfd *watched) {
    size_t kept = 0;
    for (size_t i = 0; i < drain_count; i++) {
        ssize_t size = watched[i].revents ? read(drains[i], chunk, sizeof chunk) : 1;
        if (size > 0 || (size < 0 && errno == EAGAIN)) drains[kept++] = drains[i];
        else close(drains[i]);
    }
    drain_count = kept;
}
