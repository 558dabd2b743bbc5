// A checkpoint is described without being loaded.
#include "check.h"

int main(int argc, char **argv) {
    CHECK(argc == 2);
    tenon_engine *engine;
    tenon_inspection *found = NULL;
    OK(tenon_engine_create(&(tenon_engine_options){.size = sizeof(tenon_engine_options), .device = TENON_DEVICE_CPU},
                           &engine));
    tenon_error *error = tenon_inspection_create(engine, "no-such-folder", NULL, &found);
    CHECK(error && !found && strstr(tenon_error_message(error), "no-such-folder"));
    tenon_error_free(error);

    OK(tenon_inspection_create(engine, argv[1], NULL, &found));
    tenon_engine_free(engine);
    CHECK(strcmp(tenon_inspection_family(found), "kimi_k3") == 0);
    CHECK(strcmp(tenon_inspection_formats(found), "BF16,MXFP4") == 0);
    // Two layers cache 32 + 16 values in half precision.
    CHECK(tenon_inspection_cache_bytes_per_token(found) == 2 * 48 * 2);
    CHECK(tenon_inspection_weight_bytes(found) > 0 && tenon_inspection_state_bytes(found) > 0);
    tenon_inspection_free(found);
    CHECK(tenon_inspection_weight_bytes(NULL) == 0 && *tenon_inspection_family(NULL) == 0);
    return 0;
}
