/* Recording from an engine written in C or C++. Link libprobe_recorder, which `cargo build --release -p probe-c` makes.
 *
 * Nothing here waits for the disk or fails: a failure stops the recording, with one line on standard error.
 * Every function takes NULL for its handle, and then does nothing. Text is UTF-8, and NULL counts as empty.
 * Whatever is passed is copied before the function returns. A recorder may be used from any thread, and a pass from one
 * at a time.
 */
#ifndef PROBE_H
#define PROBE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct probe_recorder probe_recorder;
/* One step. */
typedef struct probe_pass probe_pass;
/* A call of a pass that has ended. 0 stands for none. */
typedef uint64_t probe_call;

/* Its elements lie on the host, in row-major order. One whose bytes do not fit its shape is recorded as a gap. */
typedef struct {
    const char *dtype; /* torch's name, such as "bfloat16". Any other is kept as raw bytes. */
    const size_t *shape;
    size_t dimensions;
    const void *data;
    size_t bytes;
    /* The rest is optional. What each dimension stands for, with spaces between: batch, token, head, channel, space,
     * time or other. It is read for inputs only. */
    const char *axes;
    /* For an input: the call and the output of it that this is. */
    probe_call source;
    size_t source_output;
} probe_tensor;

typedef struct {
    const char *name; /* For a module, the path that it has in PyTorch. */
    /* The rest is optional. */
    const char *class_name;
    /* product, lookup, norm, elementwise, sum, contraction, convolution, softmax, attention or experts. */
    const char *role;
    const char *output_axes; /* Of its first output. */
    bool is_operator;        /* A kernel that runs in the module that is open. */
} probe_op;

/* A rank's index in a group, and the group's size. */
typedef struct {
    uint32_t index, size;
} probe_coordinate;

/* As `probe run` or the PROBE_* variables ask. It records nothing without PROBE_DUMP_PATH. */
probe_recorder *probe_from_env(void);
probe_recorder *probe_tensors(const char *dump_path);
probe_recorder *probe_statistics(const char *dump_path);
/* Waits until all is written, for up to two minutes, and frees the recorder. Returns whether the dump is whole. */
bool probe_close(probe_recorder *recorder);

/* Pauses or resumes, from the next pass on. */
void probe_set_on(const probe_recorder *recorder, bool on);
/* Notes something that bears on numerics, such as a version. */
void probe_setting(const probe_recorder *recorder, const char *name, const char *value);
/* Records a summary of a weight. With `data` NULL, only its type and shape are kept. */
void probe_weight(const probe_recorder *recorder, const char *module, const char *name, const probe_tensor *weight);
/* States that a module is an embedding of so many rows. */
void probe_table(const probe_recorder *recorder, const char *module, uint64_t rows);
void probe_class_role(const probe_recorder *recorder, const char *class_name, const char *role);
/* States this process's place along data, pipeline, tensor, expert and context parallelism. */
void probe_mesh(const probe_recorder *recorder, const probe_coordinate places[5]);
/* States that the engine has nothing left to do, so that the dump is whole even if the engine is killed now. */
void probe_idle(const probe_recorder *recorder);

probe_pass *probe_begin_pass(const probe_recorder *recorder);
/* Frees the pass. `error` is NULL unless the step has failed. */
void probe_end_pass(probe_pass *pass, const char *error);
/* Says that the step's next rows are these tokens of a request. Name its requests before its first call. */
void probe_request(probe_pass *pass, const char *name, uint64_t first_position, const uint32_t *tokens, size_t count);
/* The same for a request that begins behind tokens which came from a cache. */
void probe_request_after(probe_pass *pass, const char *name, const uint32_t *earlier, size_t earlier_count,
                         const uint32_t *tokens, size_t count);
/* Whether a module of this path would be recorded, so that its tensors need not be fetched from a device otherwise. */
bool probe_wants(const probe_pass *pass, const char *path);

/* Calls nest, and each that is entered must be left. */
void probe_enter(probe_pass *pass, const probe_op *op, const probe_tensor *inputs, size_t count);
probe_call probe_exit(probe_pass *pass, const probe_tensor *outputs, size_t count);
void probe_exit_with_error(probe_pass *pass, const char *error);
/* Records any value under a name. */
void probe_save(probe_pass *pass, const char *name, const probe_tensor *values, size_t count);
/* States what tells this step from the others, such as a diffusion model's timestep. */
void probe_key(probe_pass *pass, double key);
/* States that the step read or wrote state that outlives it. `request` may be NULL, `layer` negative, and `start` past
 * `end`, where the state has none. */
void probe_state(probe_pass *pass, bool is_written, const char *name, const char *request, uint64_t start, uint64_t end,
                 int32_t layer, uint64_t hash);

#ifdef __cplusplus
}
#endif
#endif
