/* The minimum overhead of any module: a command filter and a keyspace subscription with empty
 * callbacks. The load argument is the event mask. */
#include "../../tests/server/module_api.h"

static void ignore_command(void *command) {}

static int ignore_event(void *ctx, int event_class, const char *event, void *key) { return 0; }

int RedisModule_OnLoad(void *ctx, void **argv, int argc) {
    long long event_mask;
    get_api = *(void **)ctx;
    API(void, SetModuleAttribs, void *, const char *, int, int)(ctx, "noop", 1, 1);
    API(int, StringToLongLong, void *, long long *)(argv[0], &event_mask);
    API(void *, RegisterCommandFilter, void *, void *, int)(ctx, ignore_command, 0);
    return API(int, SubscribeToKeyspaceEvents, void *, int, void *)(ctx, (int)event_mask, ignore_event);
}
