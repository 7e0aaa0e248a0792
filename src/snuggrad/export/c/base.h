/* The runtime of an export. Only the export's own C file includes it, after its constants. */

#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAYBE_UNUSED __attribute__((unused))

enum { ALIGNMENT = 64 };
enum { PARAMETERS, FAULT }; /* the first blocks */

/* A piece of memory that kernels are given. An ARGUMENT stands for a pointer of the caller's. */
typedef struct {
  enum { WEIGHT, STATE, TEMPORARY, IMAGE, ARGUMENT } kind;
  size_t bytes;
  size_t stored_at;                    /* in the weights file; 0 if it starts as zeros */
  size_t at;                           /* in the arena, which begins with the state */
  size_t width, height, channel_bytes; /* of an image */
} Block;

/* It lies `offset` bytes into its block, and further by one of the call's shifts. */
typedef struct {
  uint32_t block, shift;
  int64_t offset;
} Argument;

/* A launch. Its arguments end where those of the next begin. */
typedef struct {
  uint32_t kernel, first_argument;
} Step;

/* A pointer of the caller's. Kernels write an OUT, and a COPY is filled from its block at the end.
 */
typedef struct {
  void *data;
  size_t bytes;
  uint32_t block;
  enum { IN, INOUT, OUT, COPY, END } access;
} Buffer;

static const Block blocks[BLOCKS];
static const Argument arguments[ARGUMENTS + 1];
static const Step steps[STEPS + 1];

/* The memory that the caller did not give. */
typedef struct {
  void *arena, *weights;
  size_t weights_bytes;
} Mappings;

/* What every instance has. After an error, the rest of the call does nothing. */
typedef struct {
  snuggrad_status status;
  atomic_bool is_busy;
  Mappings own;
  atomic_bool is_generating; /* the rest is for language models */
  int64_t known;             /* how many ids the KV cache is known to hold */
  int32_t known_ids[CONTEXT + 1];
} Common;

static const snuggrad_status success = {SNUGGRAD_OK, "No error."};

static snuggrad_status failure(snuggrad_code code, const char *message) {
  return (snuggrad_status){code, message};
}

/* An instance begins with its Common. */
static void fail(Instance *self, snuggrad_code code, const char *message) {
  Common *common = (Common *)self;
  if (!common->status.code) common->status = failure(code, message);
}

static bool is_well(const Instance *self) { return !((const Common *)self)->status.code; }

/* The arithmetic of sizes, which rounds down. An empty axis has no positions. */
MAYBE_UNUSED static int64_t quotient_of(int64_t a, int64_t b) {
  return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
}

MAYBE_UNUSED static int64_t remainder_of(int64_t a, int64_t b) {
  return b ? a - quotient_of(a, b) * b : 0;
}

MAYBE_UNUSED static int64_t minimum_of(int64_t a, int64_t b) { return a < b ? a : b; }
