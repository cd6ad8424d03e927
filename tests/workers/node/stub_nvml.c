/* Stands in for NVML, with three GPUs. A file in FOLDER named lostN makes GPU N fail, and one named mismatch, all. */

#include <stdio.h>
#include <unistd.h>

enum { SUCCESS = 0, GPU_IS_LOST = 15, VERSION_MISMATCH = 18 };

typedef long Handle; /* The GPU's index, plus 1. */

static int state_of(Handle gpu) {
    char path[4096];
    snprintf(path, sizeof path, "%s/lost%ld", FOLDER, gpu - 1);
    return access(path, F_OK) ? SUCCESS : GPU_IS_LOST;
}

int nvmlInitWithFlags(unsigned flags) { return access(FOLDER "/mismatch", F_OK) ? SUCCESS : VERSION_MISMATCH; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 3;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *gpu) { return state_of(*gpu = index + 1); }

int nvmlDeviceGetUUID(Handle gpu, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%ld", gpu - 1);
    return state_of(gpu);
}

int nvmlDeviceGetName(Handle gpu, char *name, unsigned size) {
    snprintf(name, size, "NVIDIA Stub");
    return state_of(gpu);
}

int nvmlDeviceGetMemoryInfo(Handle gpu, unsigned long long total_free_used[3]) {
    total_free_used[0] = total_free_used[1] = 1 << 30;
    total_free_used[2] = 1 << 20;
    return state_of(gpu);
}

int nvmlDeviceGetUtilizationRates(Handle gpu, unsigned percent_of_cores_and_memory[2]) {
    percent_of_cores_and_memory[0] = percent_of_cores_and_memory[1] = 40;
    return state_of(gpu);
}
