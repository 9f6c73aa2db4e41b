/* A module with a type of its own and one search index. It looks up the few functions that it needs. */

#include <stddef.h>

static int (*find)(const char *name, void *function);

static void save(void *file, void *value) {
    void (*save_number)(void *, unsigned long long);
    find("RedisModule_SaveUnsigned", &save_number);
    save_number(file, 7);
}

/* The version 1 methods of a type. The others do not run while nothing is loaded or deleted. */
static struct {
    unsigned long long version;
    void *methods[6];
} methods = {1, {NULL, save}};

static void *type;

/* THING.MAKE key */
static int make(void *context, void **words, int count) {
    void *(*open_key)(void *, void *, int);
    int (*set_value)(void *, void *, void *);
    void (*close_key)(void *);
    int (*reply)(void *, long long);
    int (*replicate)(void *);
    find("RedisModule_ReplicateVerbatim", &replicate);
    find("RedisModule_OpenKey", &open_key);
    find("RedisModule_ModuleTypeSetValue", &set_value);
    find("RedisModule_CloseKey", &close_key);
    find("RedisModule_ReplyWithLongLong", &reply);
    const int for_writing = 2;
    void *key = open_key(context, words[count - 1], for_writing);
    set_value(key, type, &methods);
    close_key(key);
    replicate(context);
    return reply(context, 1);
}

/* FT._LIST */
static int list_indexes(void *context, void **words, int count) {
    int (*reply_array)(void *, long);
    int (*reply_text)(void *, const char *);
    find("RedisModule_ReplyWithArray", &reply_array);
    find("RedisModule_ReplyWithCString", &reply_text);
    reply_array(context, 1);
    return reply_text(context, "products");
}

int RedisModule_OnLoad(void *context, void **words, int count) {
    void (*describe)(void *, const char *, int, int);
    void *(*add_type)(void *, const char *, int, void *);
    int (*add_command)(void *, const char *, void *, const char *, int, int, int);
    find = *(void **)context;
    find("RedisModule_SetModuleAttribs", &describe);
    find("RedisModule_CreateDataType", &add_type);
    find("RedisModule_CreateCommand", &add_command);
    describe(context, "thing", 1, 1);
    type = add_type(context, "thingtype", 0, &methods);
    return add_command(context, "thing.make", make, "write", 1, 1, 1) ||
           add_command(context, "FT._LIST", list_indexes, "readonly", 0, 0, 0);
}
