// A stand-in for an RDMA card, for tests. It is loaded with LD_PRELOAD, passes every call on to the
// real libibverbs, and adds the habits of hardware that Soft-RoCE lacks. Each FARKV_CARD_* variable
// turns on one habit; `Habit` in src/harness/host.rs describes them.

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

// The header hides these functions behind macros.
#undef ibv_query_port
#undef ibv_reg_mr

#define LIBRARY "libibverbs.so.1"
#define REAL(name) ((__typeof__(&name))dlsym(real_dlopen(LIBRARY, RTLD_NOW), #name))
#define HABIT(name) getenv("FARKV_CARD_" name)
#define NUMBER(name) (HABIT(name) ? strtol(HABIT(name), NULL, 0) : 0)

enum { MAX_PARTITIONS = 16, NEIGHBOUR_GID_INDEX = 99, NEIGHBOUR_INTERFACE = 9999 };

// What is kept beside a queue pair or a registration.
struct note {
    const void *subject;
    struct note *next;
    struct ibv_mr *queues;
    bool is_stuck;
    unsigned access;
};

// Firmware makes and destroys one queue pair at a time.
static pthread_mutex_t firmware = PTHREAD_MUTEX_INITIALIZER;
static long live_pairs;
static pthread_mutex_t notes_lock = PTHREAD_MUTEX_INITIALIZER;
static struct note *notes;

static void keep(struct note note) {
    struct note *kept = malloc(sizeof note);
    if (!kept) abort();
    pthread_mutex_lock(&notes_lock);
    note.next = notes;
    *kept = note;
    notes = kept;
    pthread_mutex_unlock(&notes_lock);
}

static struct note take(const void *subject) {
    struct note note = {.subject = subject}, **link = &notes;
    pthread_mutex_lock(&notes_lock);
    while (*link && (*link)->subject != subject) link = &(*link)->next;
    if (*link) {
        note = **link;
        free(*link);
        *link = note.next;
    }
    pthread_mutex_unlock(&notes_lock);
    return note;
}

// Appends a line to the record. The file is opened each time, so a forked child inherits nothing.
__attribute__((format(printf, 3, 4))) static void record(const char *call, struct ibv_context *context,
                                                         const char *format, ...) {
    if (!HABIT("RECORD")) return;
    int saved = errno;
    char thread[16] = "", fields[256], line[512];
    prctl(PR_GET_NAME, thread);
    va_list values;
    va_start(values, format);
    vsnprintf(fields, sizeof fields, format, values);
    va_end(values);
    int bytes = snprintf(line, sizeof line, "%s device=%s %s thread=%s\n", call, context->device->name,
                         fields, thread);
    int file = open(HABIT("RECORD"), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (file < 0 || write(file, line, bytes) != bytes) abort();
    close(file);
    errno = saved;
}

static void *real_dlopen(const char *file, int flags) {
    return ((__typeof__(&dlopen))dlsym(RTLD_NEXT, "dlopen"))(file, flags);
}

// A handle finds the real library's symbols in spite of LD_PRELOAD, so the caller gets this
// library's handle. What this one does not define is then found in the real one, which it links.
void *dlopen(const char *file, int flags) {
    Dl_info own;
    if (file && !strcmp(file, LIBRARY) && dladdr(&notes, &own)) file = own.dli_fname;
    return real_dlopen(file, flags);
}

// Devices

struct ibv_device **ibv_get_device_list(int *count) {
    struct ibv_device **list = REAL(ibv_get_device_list)(count);
    if (!list) return NULL;
    int shown = 0;
    for (struct ibv_device **next = list; *next; next++) {
        struct ibv_device *device = *next;
        if (HABIT("DEVICES") && !strstr(HABIT("DEVICES"), device->name)) continue;
        if (HABIT("SYSFS")) {
            char path[sizeof device->ibdev_path] = "";
            snprintf(path, sizeof path, "%s/%s", HABIT("SYSFS"), device->name);
            memcpy(device->ibdev_path, path, sizeof path);
        }
        list[shown++] = device;
    }
    list[shown] = NULL;
    if (count) *count = shown;
    return list;
}

static int (*real_poll_cq)(struct ibv_cq *, int, struct ibv_wc *);

static int poll_with_vendor_error(struct ibv_cq *queue, int most, struct ibv_wc *entries) {
    int count = real_poll_cq(queue, most, entries);
    for (int at = 0; at < count; at++)
        if (entries[at].status != IBV_WC_SUCCESS) entries[at].vendor_err = NUMBER("VENDOR_ERROR");
    return count;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = REAL(ibv_open_device)(device);
    if (!context) return NULL;
    record("open", context, "file=%d", context->cmd_fd);
    if (HABIT("VENDOR_ERROR")) {
        real_poll_cq = context->ops.poll_cq;
        context->ops.poll_cq = poll_with_vendor_error;
    }
    return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device) {
    int code = REAL(ibv_query_device)(context, device);
    if (HABIT("MAX_PAIRS")) device->max_qp = NUMBER("MAX_PAIRS");
    if (HABIT("NO_READ_DEPTH")) device->max_qp_rd_atom = device->max_qp_init_rd_atom = 0;
    return code;
}

// Ports

static int partitions(uint16_t keys[MAX_PARTITIONS]) {
    int count = 0;
    for (char *rest = HABIT("PARTITIONS"); rest && *rest && count < MAX_PARTITIONS;)
        keys[count++] = strtol(rest, &rest, 0);
    return count;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *port) {
    uint16_t keys[MAX_PARTITIONS];
    int code = REAL(ibv_query_port)(context, number, port), count = partitions(keys);
    if (count) ((struct ibv_port_attr *)port)->pkey_tbl_len = count;
    return code;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key) {
    uint16_t keys[MAX_PARTITIONS];
    int count = partitions(keys);
    if (!count) return REAL(ibv_query_pkey)(context, port, index, key);
    if (index < 0 || index >= count) return errno = EINVAL, -1;
    *key = htons(keys[index]);
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t most,
                             uint32_t flags, size_t entry_bytes) {
    ssize_t count = REAL(_ibv_query_gid_table)(context, entries, most, flags, entry_bytes);
    if (!HABIT("NEIGHBOUR") || count < 0 || (size_t)count == most) return count;
    memmove(entries + 1, entries, count * sizeof *entries);
    *entries = (struct ibv_gid_entry){.gid_index = NEIGHBOUR_GID_INDEX,
                                      .port_num = 1,
                                      .gid_type = IBV_GID_TYPE_ROCE_V2,
                                      .ndev_ifindex = NEIGHBOUR_INTERFACE};
    if (inet_pton(AF_INET6, HABIT("NEIGHBOUR"), entries->gid.raw) != 1) abort();
    return count + 1;
}

// Memory

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t bytes, uint64_t address,
                                unsigned access) {
    struct ibv_mr *memory = REAL(ibv_reg_mr_iova2)(domain, start, bytes, address, access);
    if (!memory) return NULL;
    keep((struct note){.subject = memory, .access = access});
    record("register", domain->context, "bytes=%zu access=%u", bytes, access);
    return memory;
}

// The real function would call ibv_reg_mr_iova2 above, and the registration be recorded twice.
struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *start, size_t bytes, int access) {
    return ibv_reg_mr_iova2(domain, start, bytes, (uintptr_t)start, access);
}

int ibv_dereg_mr(struct ibv_mr *memory) {
    struct ibv_mr was = *memory;
    unsigned access = take(memory).access;
    if (HABIT("DEREGISTER_US")) usleep(NUMBER("DEREGISTER_US"));
    int code = REAL(ibv_dereg_mr)(memory);
    if (!code) record("deregister", was.context, "bytes=%zu access=%u", was.length, access);
    return code;
}

// Queue pairs

static size_t power_of_two(size_t least) {
    size_t power = 1;
    while (power < least) power *= 2;
    return power;
}

// Pins as much as mlx5 does for a pair: its send queue in blocks of 64 bytes, its completion queue
// and a doorbell page. The kernel counts the registration against memlock as it would those.
static struct ibv_mr *pin_queues(struct ibv_pd *domain, const struct ibv_qp_init_attr *wanted) {
    size_t request_bytes = (wanted->cap.max_inline_data + 36 + 63) / 64 * 64;
    size_t bytes = power_of_two(wanted->cap.max_send_wr * request_bytes) +
                   64 * power_of_two(wanted->send_cq->cqe) + 4096;
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return NULL;
    struct ibv_mr *queues =
        REAL(ibv_reg_mr_iova2)(domain, start, bytes, (uintptr_t)start, IBV_ACCESS_LOCAL_WRITE);
    if (!queues) munmap(start, bytes);
    return queues;
}

static void unpin_queues(struct ibv_mr *queues) {
    if (!queues) return;
    struct ibv_mr was = *queues;
    REAL(ibv_dereg_mr)(queues);
    munmap(was.addr, was.length);
}

static void enter_firmware(void) {
    pthread_mutex_lock(&firmware);
    if (HABIT("PAIR_US")) usleep(NUMBER("PAIR_US"));
}

static struct ibv_qp *make_pair(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) {
    struct ibv_mr *queues = NULL;
    if (HABIT("NO_RELIABLE_PAIRS") && wanted->qp_type == IBV_QPT_RC) return errno = EOPNOTSUPP, NULL;
    if (HABIT("MAX_PAIRS") && live_pairs >= NUMBER("MAX_PAIRS")) return errno = ENOMEM, NULL;
    if (HABIT("PINS_QUEUES") && !(queues = pin_queues(domain, wanted))) return NULL;
    struct ibv_qp *pair = REAL(ibv_create_qp)(domain, wanted);
    if (!pair) {
        unpin_queues(queues);
        return NULL;
    }
    live_pairs++;
    keep((struct note){.subject = pair, .queues = queues});
    record("make", pair->context, "pair=%u pinned=%zu", pair->qp_num, queues ? queues->length : 0);
    return pair;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) {
    enter_firmware();
    struct ibv_qp *pair = make_pair(domain, wanted);
    if (!pair) record("refuse-make", domain->context, "errno=%d", errno);
    pthread_mutex_unlock(&firmware);
    return pair;
}

int ibv_destroy_qp(struct ibv_qp *pair) {
    struct ibv_qp was = *pair;
    enter_firmware();
    struct note note = take(pair);
    note.is_stuck |= HABIT("STICKS") && !unlink(HABIT("STICKS"));
    int code = note.is_stuck ? EBUSY : REAL(ibv_destroy_qp)(pair);
    if (code) {
        keep(note);
    } else {
        live_pairs--;
        unpin_queues(note.queues);
    }
    record(code ? "refuse-destroy" : "destroy", was.context, "pair=%u", was.qp_num);
    pthread_mutex_unlock(&firmware);
    return code;
}

int ibv_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *asked, int fields) {
    struct ibv_qp_attr given = *asked;
    if (fields & IBV_QP_PKEY_INDEX) {
        record("partition", pair->context, "pair=%u pkey_index=%u", pair->qp_num, asked->pkey_index);
        // Soft-RoCE has one partition.
        if (HABIT("PARTITIONS")) given.pkey_index = 0;
    }
    if (fields & IBV_QP_AV) {
        char peer[INET6_ADDRSTRLEN];
        inet_ntop(AF_INET6, asked->ah_attr.grh.dgid.raw, peer, sizeof peer);
        record("connect", pair->context, "pair=%u dgid=%s sgid_index=%u sl=%u path_mtu=%u", pair->qp_num,
               peer, asked->ah_attr.grh.sgid_index, asked->ah_attr.sl, 128u << asked->path_mtu);
    }
    if (HABIT("ACK_TIMEOUT")) given.timeout = NUMBER("ACK_TIMEOUT");
    return REAL(ibv_modify_qp)(pair, &given, fields);
}
