/* Stands in for libnvidia-ml.so.1 under the real pynvml. Steered by fake_nvml.py, which mirrors
 * `struct device`. A value below -1 makes its call fail with that NVML code: -3 is "not supported".
 * -1 is given as it is, which is all ones.
 * Leaving a function out imitates a driver that is too old to have it. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef long long i64;
typedef unsigned long long u64;
enum { OK = 0, UNINITIALIZED = 1, BAD_ARGUMENT = 2, UNSUPPORTED = 3, NOT_FOUND = 6, NO_DRIVER = 9,
       TIMEOUT = 10, TOO_SMALL = 7, LOST = 15, BAD_VERSION = 25, UNKNOWN = 999, XID_EVENT = 8, CARDS = 4 };

struct device {
    volatile i64 error, model, memory_total, memory_used, utilization, power_mw, power_limit_mw,
        energy_mj, temperature, clock_reasons, ecc_corrected, ecc_uncorrected, remap_pending,
        remap_failed, recovery_action, event_types, mig_instances, registered, xid, xid_instance,
        uuid_failures, energy_reads, gpm, sm, tensor, bandwidth, processes, pids[4], process_bytes[4];
    char name[64];
};
/* The cards, then the MIG instances of card 0, then one whose `error` blocks every call. The rest
 * fills a page, which FAKE_NVML_SHARED can replace with a file's. */
struct device fake_devices[256] __attribute__((aligned(65536)));
#define BLOCKED (fake_blocked || fake_devices[2 * CARDS].error)
volatile i64 fake_cards, fake_init_error, fake_blocked, fake_references, fake_waits,
    fake_count_error, fake_samples;

#define ENTER(d) do { while (BLOCKED) usleep(2000); if (!fake_references) return UNINITIALIZED; \
                      if ((d)->error) return (int)(d)->error; } while (0)
#define GIVE(d, field, out) do { ENTER(d); i64 value = (d)->field; if (value < -1) return (int)-value; \
                                 *(out) = value; return OK; } while (0)
#define NUMBER(d) ((int)((d) - fake_devices))

int nvmlInitWithFlags(unsigned flags) {
    while (BLOCKED) usleep(2000);
    if (fake_init_error || !fake_cards) return fake_init_error ? (int)fake_init_error : NO_DRIVER;
    __atomic_add_fetch(&fake_references, 1, __ATOMIC_SEQ_CST);
    return OK;
}
int nvmlShutdown(void) { __atomic_sub_fetch(&fake_references, 1, __ATOMIC_SEQ_CST); return OK; }
const char *nvmlErrorString(int code) { return "fake error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "0.0-fake"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = fake_cards; return fake_count_error; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct device **out) {
    ENTER(&fake_devices[index]);
    *out = &fake_devices[index];
    return OK;
}
int nvmlDeviceGetUUID(struct device *d, char *text, unsigned size) {
    ENTER(d);
    if (d->uuid_failures > 0) return d->uuid_failures--, UNKNOWN;
    snprintf(text, size, "%s-%08d-0000-0000-0000-000000000000", NUMBER(d) < CARDS ? "GPU" : "MIG",
             NUMBER(d) * 11111111);
    return OK;
}
int nvmlDeviceGetName(struct device *d, char *text, unsigned size) {
    ENTER(d);
    if (*d->name) snprintf(text, size, "%s", d->name);
    else snprintf(text, size, "Fake GPU %lld", d->model);
    return OK;
}

int nvmlDeviceGetMigMode(struct device *d, unsigned *now, unsigned *pending) {
    ENTER(d);
    *now = *pending = d->mig_instances > 0;
    return OK;
}
int nvmlDeviceGetMaxMigDeviceCount(struct device *d, unsigned *count) { ENTER(d); *count = CARDS; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(struct device *d, unsigned index, struct device **out) {
    ENTER(d);
    if (index >= d->mig_instances) return NOT_FOUND;
    *out = &fake_devices[CARDS + index];
    return OK;
}
int nvmlDeviceGetGpuInstanceId(struct device *d, unsigned *id) { *id = NUMBER(d) - CARDS + 1; return OK; }
int nvmlDeviceGetComputeInstanceId(struct device *d, unsigned *id) { *id = 0; return OK; }

struct memory_v1 { u64 total, free, used; };
struct memory_v2 { unsigned version; u64 total, reserved, free, used; };
int nvmlDeviceGetMemoryInfo(struct device *d, struct memory_v1 *m) {
    m->used = d->memory_used;
    m->free = d->memory_total - m->used;
    GIVE(d, memory_total, &m->total);
}
int nvmlDeviceGetMemoryInfo_v2(struct device *d, struct memory_v2 *m) {
    if (m->version != (sizeof *m | 2u << 24)) return BAD_VERSION;
    m->used = d->memory_used;
    m->free = d->memory_total - m->used;
    GIVE(d, memory_total, &m->total);
}
int nvmlDeviceGetUtilizationRates(struct device *d, unsigned *rates) { rates[1] = 7; GIVE(d, utilization, rates); }
int nvmlDeviceGetPowerUsage(struct device *d, unsigned *out) { GIVE(d, power_mw, out); }
int nvmlDeviceGetEnforcedPowerLimit(struct device *d, unsigned *out) { GIVE(d, power_limit_mw, out); }
int nvmlDeviceGetTotalEnergyConsumption(struct device *d, u64 *out) {
    d->energy_reads++;
    GIVE(d, energy_mj, out);
}
int nvmlDeviceGetTemperature(struct device *d, unsigned sensor, unsigned *out) { GIVE(d, temperature, out); }
int nvmlDeviceGetCurrentClocksEventReasons(struct device *d, u64 *out) { GIVE(d, clock_reasons, out); }
int nvmlDeviceGetTotalEccErrors(struct device *d, unsigned uncorrected, unsigned counter, u64 *out) {
    if (uncorrected) GIVE(d, ecc_uncorrected, out);
    GIVE(d, ecc_corrected, out);
}
int nvmlDeviceGetRemappedRows(struct device *d, unsigned *corrected, unsigned *uncorrected,
                              unsigned *pending, unsigned *failed) {
    *corrected = 0;
    *uncorrected = d->remap_pending > 0;
    *failed = d->remap_failed;
    GIVE(d, remap_pending, pending);
}

struct field { uint32_t id, scope; int64_t time, latency; int type, status; u64 value; };
int nvmlDeviceGetFieldValues(struct device *d, int count, struct field *fields) {
    ENTER(d);
    for (struct field *f = fields; f < fields + count; f++) {
        i64 value = f->id == 230 ? d->recovery_action : -UNSUPPORTED;
        f->status = value < -1 ? (int)-value : OK;
        f->type = 1;
        f->value = value < -1 ? 0 : value;
    }
    return OK;
}

struct process { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; };
int nvmlDeviceGetComputeRunningProcesses_v3(struct device *d, unsigned *count, struct process *out) {
    ENTER(d);
    i64 listed = d->processes, room = *count;
    if (listed < 0) return (int)-listed;
    *count = listed;
    if (room < listed) return TOO_SMALL;
    for (int i = 0; i < listed; i++) out[i] = (struct process){d->pids[i], d->process_bytes[i], ~0u, ~0u};
    return OK;
}

/* It refuses samples in the wrong order or under 100 ms apart, for which a real card gives nonsense. */
struct sample { struct device *device; double at; };
struct metric { unsigned id; int status; double value; char *names[3]; };
struct metrics { unsigned version, count; struct sample *older, *newer; struct metric each[]; };
int nvmlGpmQueryDeviceSupport(struct device *d, unsigned *support) { GIVE(d, gpm, support + 1); }
int nvmlGpmSampleAlloc(struct sample **out) {
    __atomic_add_fetch(&fake_samples, 1, __ATOMIC_SEQ_CST);
    *out = calloc(1, sizeof **out);
    return OK;
}
int nvmlGpmSampleFree(struct sample *sample) {
    __atomic_sub_fetch(&fake_samples, 1, __ATOMIC_SEQ_CST);
    free(sample);
    return OK;
}
int nvmlGpmSampleGet(struct device *d, struct sample *sample) {
    ENTER(d);
    if (d->mig_instances) return UNSUPPORTED;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *sample = (struct sample){d, now.tv_sec + now.tv_nsec / 1e9};
    return OK;
}
int nvmlGpmMigSampleGet(struct device *d, unsigned instance, struct sample *sample) {
    ENTER(d);
    return nvmlGpmSampleGet(&fake_devices[CARDS + instance - 1], sample);
}
int nvmlGpmMetricsGet(struct metrics *query) {
    struct device *d = query->older->device;
    if (query->version != 1) return BAD_VERSION;
    if (d != query->newer->device || query->newer->at - query->older->at <= 0.1) return BAD_ARGUMENT;
    for (struct metric *m = query->each; m < query->each + query->count; m++) {
        i64 value = m->id == 2 ? d->sm : m->id == 5 ? d->tensor : m->id == 10 ? d->bandwidth : -UNSUPPORTED;
        m->status = value < -1 ? (int)-value : OK;
        m->value = value < -1 ? 0 : value == -1 ? __builtin_nan("") : value;
    }
    return OK;
}

/* Also stands in for libcuda.so.1, with one device. Retaining its context creates it. */
volatile i64 fake_context_active, fake_context_error, fake_context_holds, fake_context_asked;
static __thread int context_is_current;
int cuDeviceGetCount(int *count) { while (BLOCKED) usleep(2000); *count = 1; return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *active = fake_context_active;
    fake_context_asked += !*active;
    return OK;
}
int cuDevicePrimaryCtxRetain(void **context, int device) {
    fake_context_active = 1;
    fake_context_holds++;
    *context = fake_devices;
    return OK;
}
int cuDevicePrimaryCtxRelease_v2(int device) { fake_context_holds--; fake_context_asked++; return OK; }
int cuCtxPushCurrent_v2(void *context) { context_is_current = context == fake_devices; return OK; }
int cuCtxPopCurrent_v2(void **context) { context_is_current = 0; return OK; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return context_is_current ? fake_context_error : 201; }

struct event { struct device *device; u64 type, data; unsigned gpu_instance, compute_instance; };
int nvmlDeviceGetSupportedEventTypes(struct device *d, u64 *out) { GIVE(d, event_types, out); }
int nvmlEventSetCreate(void **set) { *set = fake_devices; return OK; }
int nvmlEventSetFree(void *set) { return OK; }
int nvmlDeviceRegisterEvents(struct device *d, u64 types, void *set) {
    ENTER(d);
    if (types & ~d->event_types) return UNSUPPORTED;
    d->registered = types;
    return OK;
}
int nvmlEventSetWait_v2(void *set, struct event *event, unsigned timeout_ms) {
    fake_waits++;
    for (unsigned waited = 0;; waited += 2) {
        for (struct device *d = fake_devices; d < fake_devices + CARDS; d++) {
            if (!(d->registered & XID_EVENT)) continue;
            u64 xid = __atomic_exchange_n(&d->xid, 0, __ATOMIC_SEQ_CST);
            if (xid) {
                *event = (struct event){d, XID_EVENT, xid, d->xid_instance, ~0u};
                return OK;
            }
            if (d->error == LOST) return LOST;
        }
        if (waited >= timeout_ms) return TIMEOUT;
        usleep(2000);
    }
}

/* For a process that a test cannot reach into: FAKE_NVML_CARDS healthy cards, or a hung driver. */
__attribute__((constructor)) static void from_environment(void) {
    char *cards = getenv("FAKE_NVML_CARDS");
    fake_blocked = getenv("FAKE_NVML_BLOCKED") != NULL;
    fake_cards = cards ? *cards - '0' : 0;
    for (int i = 0; i < fake_cards; i++)
        fake_devices[i] = (struct device){.memory_total = 80LL << 30, .memory_used = 79LL << 30,
                                          .temperature = 60, .event_types = XID_EVENT,
                                          .power_limit_mw = 700000, .processes = -UNSUPPORTED};
}

__attribute__((constructor)) static void share_cards(void) {
    const char *path = getenv("FAKE_NVML_SHARED");
    if (!path) return;
    mmap(fake_devices, getpagesize(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, open(path, O_RDWR), 0);
    fake_cards = 2;
}
