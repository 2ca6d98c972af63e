// Stands in for the Vulkan loader. When the file DROP_WHEN appears, it drops the work of one
// submission but still reports it as done, as Metal does with a command buffer that was killed.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    uint32_t type;
    const void *next;
    uint32_t waits;
    const void *wait_semaphores, *wait_stages;
    uint32_t command_buffer_count;
    const void *command_buffers;
    uint32_t signals;
    const void *signal_semaphores;
} SubmitInfo;
typedef void *Lookup(void *owner, const char *name);

static Lookup *device_lookup;
static int (*submit)(void *queue, uint32_t count, const SubmitInfo *infos, uint64_t fence);

static int submit_or_drop(void *queue, uint32_t count, const SubmitInfo *infos, uint64_t fence) {
    if (count != 1 || unlink(getenv("DROP_WHEN")) != 0) return submit(queue, count, infos, fence);
    SubmitInfo emptied = *infos;
    emptied.command_buffer_count = 0;
    return submit(queue, 1, &emptied, fence);
}

static void *look_up_for_device(void *device, const char *name) {
    void *found = device_lookup(device, name);
    if (strcmp(name, "vkQueueSubmit") != 0) return found;
    submit = found;
    return submit_or_drop;
}

void *vkGetInstanceProcAddr(void *instance, const char *name) {
    Lookup *lookup = dlsym(dlopen(getenv("REAL_VULKAN"), RTLD_NOW), "vkGetInstanceProcAddr");
    void *found = lookup(instance, name);
    if (strcmp(name, "vkGetDeviceProcAddr") != 0) return found;
    device_lookup = found;
    return look_up_for_device;
}
