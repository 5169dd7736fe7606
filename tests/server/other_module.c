/* A second module for the tests, with these commands:
 *   OTHER.CALL command args...  runs a command
 *   OTHER.PERSIST key           removes the key's TTL through the module API
 *   OTHER.EVENTCOUNT            returns the number of string events received
 *   OTHER.SCHEDULEWRITE         writes k:1 from a timer
 *   OTHER.WRITEONEVENT          writes k:reaction in the next generic event
 *   OTHER.UPSERT key class      creates or updates a key of this module's type, and raises an event */
#include "module_api.h"

static int run_command(void *ctx, void **argv, int argc) {
    API(void, AutoMemory, void *)(ctx);
    const char *name = API(const char *, StringPtrLen, void *, size_t *)(argv[1], NULL);
    void *reply = API(void *, Call, void *, const char *, const char *, ...)(ctx, name, "!v", argv + 2, (size_t)argc - 2);
    return API(int, ReplyWithCallReply, void *, void *)(ctx, reply);
}

enum { WRITE_MODE = 2, GENERIC_EVENTS = 4, STRING_EVENTS = 8 };

static int persist_key(void *ctx, void **argv, int argc) {
    void *key = API(void *, OpenKey, void *, void *, int)(ctx, argv[1], WRITE_MODE);
    API(int, SetExpire, void *, long long)(key, -1);
    API(void, CloseKey, void *)(key);
    API(int, NotifyKeyspaceEvent, void *, int, const char *, void *)(ctx, GENERIC_EVENTS, "persist", argv[1]);
    return API(int, ReplyWithLongLong, void *, long long)(ctx, 1);
}

static long long event_count;

static int count_event(void *ctx, int event_class, const char *event, void *key) {
    event_count++;
    return 0;
}

static int reply_with_event_count(void *ctx, void **argv, int argc) {
    return API(int, ReplyWithLongLong, void *, long long)(ctx, event_count);
}

static void write_key(void *ctx, const char *text, size_t len) {
    void *(*create_string)(void *, const char *, size_t) = find_api_function("RedisModule_CreateString");
    void *name = create_string(NULL, text, len), *value = create_string(NULL, "late", 4);
    void *key = API(void *, OpenKey, void *, void *, int)(ctx, name, WRITE_MODE);
    API(int, StringSet, void *, void *)(key, value);
    API(void, CloseKey, void *)(key);
    API(int, NotifyKeyspaceEvent, void *, int, const char *, void *)(ctx, STRING_EVENTS, "set", name);
    API(void, FreeString, void *, void *)(NULL, name);
    API(void, FreeString, void *, void *)(NULL, value);
}

static void write_on_timer(void *ctx, void *timer_data) { write_key(ctx, "k:1", 3); }

static int schedule_write(void *ctx, void **argv, int argc) {
    API(long long, CreateTimer, void *, long long, void *, void *)(ctx, 100, write_on_timer, NULL);
    return API(int, ReplyWithLongLong, void *, long long)(ctx, 1);
}

static int write_on_first_event(void *ctx, int event_class, const char *event, void *key) {
    static int call_count;
    if (call_count++ == 0) write_key(ctx, "k:reaction", 10);
    return 0;
}

static int subscribe_to_generic_events(void *ctx, void **argv, int argc) {
    API(int, SubscribeToKeyspaceEvents, void *, int, void *)(ctx, GENERIC_EVENTS, write_on_first_event);
    return API(int, ReplyWithLongLong, void *, long long)(ctx, 1);
}

static void *document_type;

static void free_document(void *value) {}

static int upsert_document(void *ctx, void **argv, int argc) {
    long long event_class;
    API(int, StringToLongLong, void *, long long *)(argv[2], &event_class);
    void *key = API(void *, OpenKey, void *, void *, int)(ctx, argv[1], WRITE_MODE);
    if (API(int, KeyType, void *)(key) == 0)
        API(int, ModuleTypeSetValue, void *, void *, void *)(key, document_type, "document");
    API(void, CloseKey, void *)(key);
    API(int, NotifyKeyspaceEvent, void *, int, const char *, void *)(ctx, event_class, "other.upsert", argv[1]);
    return API(int, ReplyWithLongLong, void *, long long)(ctx, 1);
}

static int register_upsert_command(void *ctx) {
    /* Version 1 of the methods: load, save, rewrite, memory, digest and free. */
    static struct { unsigned long long version; void *functions[6]; } methods = {1, {[5] = free_document}};
    document_type = API(void *, CreateDataType, void *, const char *, int, void *)(ctx, "other-doc", 0, &methods);
    return API(int, CreateCommand, void *, const char *, void *, const char *, int, int, int)(ctx, "other.upsert", upsert_document, "write", 1, 1, 1);
}

static int register_command(void *ctx, const char *name, void *handler) {
    return API(int, CreateCommand, void *, const char *, void *, const char *, int, int, int)(ctx, name, handler, "write", 0, 0, 0);
}

int RedisModule_OnLoad(void *ctx, void **argv, int argc) {
    get_api = *(void **)ctx;
    API(void, SetModuleAttribs, void *, const char *, int, int)(ctx, "other", 1, 1);
    API(int, SubscribeToKeyspaceEvents, void *, int, void *)(ctx, STRING_EVENTS, count_event);
    return register_command(ctx, "other.call", run_command) ||
           register_command(ctx, "other.persist", persist_key) ||
           register_command(ctx, "other.eventcount", reply_with_event_count) ||
           register_command(ctx, "other.schedulewrite", schedule_write) ||
           register_command(ctx, "other.writeonevent", subscribe_to_generic_events) ||
           register_upsert_command(ctx);
}
