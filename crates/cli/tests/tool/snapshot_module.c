/* A module whose data has every field type of an RDB, in values and in aux records.
 *   SAVED.SET key   creates a key of this module's type */
#include "../../../../tests/server/module_api.h"

enum { WRITE_MODE = 2, AUX_BEFORE_AND_AFTER_KEYS = 3, VALUE_LEN = 1000 };

static void *value_type;

static void save_value(void *io, void *value) {
    static const char text[VALUE_LEN];
    API(void, SaveUnsigned, void *, unsigned long long)(io, -1);
    API(void, SaveSigned, void *, long long)(io, -5);
    API(void, SaveFloat, void *, float)(io, 1.5);
    API(void, SaveDouble, void *, double)(io, 2.5);
    API(void, SaveStringBuffer, void *, const char *, size_t)(io, text, sizeof text);
}

static void save_aux_data(void *io, int save_phase) { save_value(io, NULL); }

static size_t get_memory_usage(const void *value) { return VALUE_LEN; }

static void free_value(void *value) {}

static int create_key(void *ctx, void **argv, int argc) {
    void *key = API(void *, OpenKey, void *, void *, int)(ctx, argv[1], WRITE_MODE);
    API(int, ModuleTypeSetValue, void *, void *, void *)(key, value_type, "value");
    API(void, CloseKey, void *)(key);
    return API(int, ReplyWithLongLong, void *, long long)(ctx, 1);
}

int RedisModule_OnLoad(void *ctx, void **argv, int argc) {
    /* Version 2 of the methods: load, save, rewrite, memory, digest, free, aux load and aux save. */
    static struct { unsigned long long version; void *functions[8]; int aux_triggers; } methods = {
        2, {[1] = save_value, [3] = get_memory_usage, [5] = free_value, [7] = save_aux_data}, AUX_BEFORE_AND_AFTER_KEYS};
    get_api = *(void **)ctx;
    API(void, SetModuleAttribs, void *, const char *, int, int)(ctx, "saved", 1, 1);
    value_type = API(void *, CreateDataType, void *, const char *, int, void *)(ctx, "saved-doc", 0, &methods);
    return API(int, CreateCommand, void *, const char *, void *, const char *, int, int, int)(ctx, "saved.set", create_key, "write", 1, 1, 1);
}
