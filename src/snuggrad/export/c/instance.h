/* The life of an instance, and what surrounds each call. */

_Static_assert(sizeof(Instance) <= INSTANCE_BYTES, "The arena has no room for the tables.");

/* It must agree with `checksum` in snuggrad's export/weights.py. */
static uint64_t checksum(const char *data, size_t bytes) {
  uint64_t total = 0;
  for (size_t n = 0; n < bytes / 8; n++) {
    uint64_t word;
    memcpy(&word, data + 8 * n, 8);
    total += (word ^ word >> 32) * (2 * n + 1);
  }
  return total;
}

static const snuggrad_status wrong_length = {
    SNUGGRAD_BAD_WEIGHTS,
    "The weights have the wrong length: they are cut short, or another export's."};

static snuggrad_status check_weights(const char *weights, size_t bytes) {
  if (bytes != WEIGHTS_BYTES) return wrong_length;
  if ((uintptr_t)weights % ALIGNMENT)
    return failure(SNUGGRAD_BAD_ARGUMENT, "`weights` must start at a multiple of 64 bytes.");
  char header[ALIGNMENT] = "snuggrad weights";
  const uint64_t expected = CHECKSUM;
  memcpy(header + 16, &expected, 8);
  if (memcmp(header, weights, ALIGNMENT))
    return failure(SNUGGRAD_BAD_WEIGHTS, "These are not the weights of this export.");
  if (checksum(weights + ALIGNMENT, bytes - ALIGNMENT) != expected)
    return failure(SNUGGRAD_BAD_WEIGHTS, "The weights are damaged: their checksum is wrong.");
  return success;
}

static snuggrad_status map_weights(Mappings *own, const char *path) {
  struct stat about;
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe must not keep us waiting */
  if (file < 0)
    return failure(SNUGGRAD_BAD_WEIGHTS, "The weights file is missing, or may not be read.");
  bool is_whole =
      !fstat(file, &about) && S_ISREG(about.st_mode) && (uint64_t)about.st_size == WEIGHTS_BYTES;
  void *mapped = is_whole ? mmap(NULL, WEIGHTS_BYTES, PROT_READ, MAP_PRIVATE, file, 0) : MAP_FAILED;
  close(file);
  if (!is_whole) return wrong_length;
  if (mapped == MAP_FAILED)
    return failure(SNUGGRAD_NO_MEMORY, "The weights file cannot be mapped.");
  own->weights = mapped;
  own->weights_bytes = WEIGHTS_BYTES;
  return success;
}

/* What has been copied from the file, which is its end, need not stay in memory. */
static void unmap_copied(Mappings *own) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE),
         kept = (READ_IN_PLACE_BYTES + page - 1) / page * page;
  if (kept >= own->weights_bytes) return;
  munmap((char *)own->weights + kept, own->weights_bytes - kept);
  own->weights_bytes = kept;
}

static snuggrad_status map_arena(Mappings *own) {
  void *mapped =
      mmap(NULL, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return failure(SNUGGRAD_NO_MEMORY, "The system cannot give the arena.");
#ifdef MADV_HUGEPAGE
  madvise(mapped, ARENA_BYTES, MADV_HUGEPAGE);
#endif
  own->arena = mapped;
  return success;
}

static void unmap(Mappings own) {
  if (own.weights_bytes) munmap(own.weights, own.weights_bytes);
  if (own.arena) munmap(own.arena, ARENA_BYTES);
}

static void destroy(Instance *self) {
  if (!self) return;
  close_device(self);
  unmap(self->common.own);
}

static snuggrad_status create(Instance **instance, const snuggrad_options *options) {
  if (instance) *instance = NULL;
  if (!instance || !options || !options->weights_path == !options->weights)
    return failure(SNUGGRAD_BAD_ARGUMENT,
                   "It takes a place for the instance, and either `weights_path` or `weights`.");
  if (options->arena && options->arena_bytes < ARENA_BYTES)
    return failure(SNUGGRAD_NO_MEMORY, "`arena_bytes` is less than the header's ARENA_BYTES.");
  Mappings own = {0};
  snuggrad_status status = check_machine(options);
  if (!status.code && options->weights_path) status = map_weights(&own, options->weights_path);
  const char *weights = options->weights ? options->weights : own.weights;
  if (!status.code)
    status = check_weights(weights, options->weights ? options->weights_bytes : WEIGHTS_BYTES);
  if (!status.code && !options->arena) status = map_arena(&own);
  if (status.code) {
    unmap(own);
    return status;
  }
  char *arena = options->arena ? options->arena : own.arena;
  Instance *self = memset(arena + -(uintptr_t)arena % ALIGNMENT, 0, sizeof *self);
  self->common.status = success;
  self->common.own = own;
  open_device(self, options, weights);
  unmap_copied(&self->common.own);
  if ((status = self->common.status).code) destroy(self);
  else *instance = self;
  return status;
}

static bool overlap(const Buffer *a, const Buffer *b) {
  uintptr_t x = (uintptr_t)a->data, y = (uintptr_t)b->data;
  return a->bytes && b->bytes && x < y + b->bytes && y < x + a->bytes;
}

static const snuggrad_status busy = {
    SNUGGRAD_BUSY, "Another thread is in a call of this instance. Give each its own."};

/* If it succeeds, `end` must follow. */
static snuggrad_status begin(Instance *self, const Buffer *buffers) {
  if (!self) return failure(SNUGGRAD_BAD_ARGUMENT, "The instance is NULL.");
  for (const Buffer *a = buffers; a->access != END; a++) {
    if (a->bytes && !a->data) return failure(SNUGGRAD_BAD_ARGUMENT, "A tensor's pointer is NULL.");
    for (const Buffer *b = buffers; a->access != IN && b->access != END; b++)
      if (a != b && overlap(a, b))
        return failure(SNUGGRAD_BAD_ARGUMENT, "A tensor that the call writes overlaps another.");
  }
  if (atomic_exchange(&self->common.is_busy, true)) return busy;
  if (self->common.status.code == SNUGGRAD_DEVICE_FAILED) {
    atomic_store(&self->common.is_busy, false);
    return failure(SNUGGRAD_DEVICE_FAILED,
                   "The device failed in an earlier call. Destroy the instance.");
  }
  self->common.status = success;
  for (const Buffer *buffer = buffers; buffer->access != END; buffer++)
    if (buffer->access != COPY) attach(self, buffer);
  return success;
}

static snuggrad_status end(Instance *self, const Buffer *buffers) {
  for (const Buffer *buffer = buffers; buffer->access != END; buffer++) {
    if (buffer->access == COPY) get(self, buffer->block, 0, buffer->data, buffer->bytes);
    else detach(self, buffer);
  }
  finish(self);
  snuggrad_status status = self->common.status;
  atomic_store(&self->common.is_busy, false);
  return status;
}

MAYBE_UNUSED static bool is_set(Instance *self, uint32_t block, size_t offset) {
  char flag = 0;
  get(self, block, offset, &flag, 1);
  return flag;
}

MAYBE_UNUSED static bool has_fault(Instance *self) {
  uint32_t word = 0;
  get(self, FAULT, 0, &word, sizeof word);
  return word;
}

MAYBE_UNUSED static snuggrad_status move_state(Instance *self, char *data, bool is_write) {
  const Buffer none[] = {{NULL, 0, 0, END}};
  snuggrad_status status =
      data ? begin(self, none) : failure(SNUGGRAD_BAD_ARGUMENT, "`state` is NULL.");
  if (status.code) return status;
  if (is_write) self->common.known = 0;
  for (uint32_t n = 0; n < BLOCKS; n++) {
    const Block *block = &blocks[n];
    if (block->kind != STATE) continue;
    if (is_write) {
      put(self, n, data + block->at, block->bytes);
    } else {
      get(self, n, 0, data + block->at, block->bytes);
      memset(data + block->at + block->bytes, 0, -block->bytes % ALIGNMENT);
    }
  }
  return end(self, none);
}
