/* Calls the module API without the server's header. A module sets get_api when it loads. */
#include <stddef.h>

static int (*get_api)(const char *, void *);

static void *find_api_function(const char *name) {
    void *function = NULL;
    get_api(name, &function);
    return function;
}

#define API(result, name, ...) ((result (*)(__VA_ARGS__))find_api_function("RedisModule_" #name))
