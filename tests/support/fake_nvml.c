/* Stands in for libnvidia-ml.so.1 under the real pynvml. Steered by fake_nvml.py, which mirrors
 * `struct device`. A negative value makes its call fail with that NVML code: -3 is "not supported".
 * Leaving a function out imitates a driver that is too old to have it. */
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

typedef long long i64;
typedef unsigned long long u64;
enum { OK = 0, UNINITIALIZED = 1, UNSUPPORTED = 3, NOT_FOUND = 6, NO_DRIVER = 9, TIMEOUT = 10,
       LOST = 15, BAD_VERSION = 25, XID_EVENT = 8, CARDS = 4 };

struct device {
    volatile i64 error, model, memory_total, memory_used, utilization, power_mw, power_limit_mw,
        energy_mj, temperature, clock_reasons, ecc_corrected, ecc_uncorrected, remap_pending,
        remap_failed, recovery_action, event_types, mig_instances, registered, xid, xid_instance;
};
/* The cards, then the MIG instances of card 0. */
struct device fake_devices[2 * CARDS];
volatile i64 fake_cards, fake_init_error, fake_blocked, fake_references, fake_waits;

#define ENTER(d) do { while (fake_blocked) usleep(2000); if (!fake_references) return UNINITIALIZED; \
                      if ((d)->error) return (int)(d)->error; } while (0)
#define GIVE(d, field, out) do { ENTER(d); i64 value = (d)->field; if (value < 0) return (int)-value; \
                                 *(out) = value; return OK; } while (0)
#define NUMBER(d) ((int)((d) - fake_devices))

int nvmlInitWithFlags(unsigned flags) {
    while (fake_blocked) usleep(2000);
    if (fake_init_error || !fake_cards) return fake_init_error ? (int)fake_init_error : NO_DRIVER;
    __atomic_add_fetch(&fake_references, 1, __ATOMIC_SEQ_CST);
    return OK;
}
int nvmlShutdown(void) { __atomic_sub_fetch(&fake_references, 1, __ATOMIC_SEQ_CST); return OK; }
const char *nvmlErrorString(int code) { return "fake error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "0.0-fake"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = fake_cards; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct device **out) {
    ENTER(&fake_devices[index]);
    *out = &fake_devices[index];
    return OK;
}
int nvmlDeviceGetUUID(struct device *d, char *text, unsigned size) {
    ENTER(d);
    snprintf(text, size, "%s-%08d-0000-0000-0000-000000000000", NUMBER(d) < CARDS ? "GPU" : "MIG",
             NUMBER(d) * 11111111);
    return OK;
}
int nvmlDeviceGetName(struct device *d, char *text, unsigned size) {
    ENTER(d);
    snprintf(text, size, "Fake GPU %lld", d->model);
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
int nvmlDeviceGetTotalEnergyConsumption(struct device *d, u64 *out) { GIVE(d, energy_mj, out); }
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
        f->status = value < 0 ? (int)-value : OK;
        f->type = 1;
        f->value = value < 0 ? 0 : value;
    }
    return OK;
}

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
extern char *getenv(const char *);
__attribute__((constructor)) static void from_environment(void) {
    char *cards = getenv("FAKE_NVML_CARDS");
    fake_blocked = getenv("FAKE_NVML_BLOCKED") != NULL;
    fake_cards = cards ? *cards - '0' : 0;
    for (int i = 0; i < fake_cards; i++)
        fake_devices[i] = (struct device){.memory_total = 80LL << 30, .memory_used = 79LL << 30,
                                          .temperature = 60, .event_types = XID_EVENT};
}
