/* OpenCL: one kernel object for each launch, whose arguments are set again only when they move. */

#include <stdio.h>
#define CL_TARGET_OPENCL_VERSION 120
#ifdef __APPLE__
#include <OpenCL/opencl.h>
#else
#include <CL/cl.h>
#endif

enum { MAX_PLATFORMS = 16, MAX_DEVICES = 64, FLUSH_EVERY = 256 };

typedef struct {
  const char *name, *text;
  cl_uint axes;
  size_t grid[3], group[3]; /* a group of 0 is the driver's to choose */
  bool has_shuffles;
} Kernel;

struct INSTANCE {
  Common common;
  cl_device_id device;
  cl_context context;
  cl_command_queue queue;
  cl_mem blocks[BLOCKS];
  cl_program programs[KERNELS + 1];
  cl_kernel kernels[STEPS + 1];
  cl_ulong offsets[ARGUMENTS + 1]; /* as they were last set */
  bool is_bound[STEPS + 1], has_run[STEPS + 1];
  unsigned unflushed;
};

static const Kernel kernels[KERNELS + 1];
static _Thread_local char driver_message[4096];

static bool check(Instance *self, cl_int code, const char *what) {
  if (code && is_well(self)) {
    bool is_full = code == CL_MEM_OBJECT_ALLOCATION_FAILURE || code == CL_OUT_OF_HOST_MEMORY ||
                   code == CL_INVALID_BUFFER_SIZE;
    snprintf(driver_message, sizeof driver_message, "OpenCL could not %s: %s%d.", what,
             is_full ? "out of memory, error " : "error ", code);
    fail(self, SNUGGRAD_DEVICE_FAILED, driver_message);
  }
  return is_well(self);
}

static snuggrad_status check_machine(MAYBE_UNUSED const snuggrad_options *options) {
  return success;
}

static bool is_named(cl_device_id device, const char *part) {
  char name[1024] = "";
  clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof name - 1, name, NULL);
  return strstr(name, part);
}

/* Of those whose name has `part`: the one that it was exported for, else a GPU, else the first. */
static cl_device_id find_device(const char *part) {
  cl_platform_id platforms[MAX_PLATFORMS];
  cl_device_id devices[MAX_DEVICES], best = NULL;
  cl_uint platform_count = 0, count;
  int best_rank = -1;
  if (clGetPlatformIDs(MAX_PLATFORMS, platforms, &platform_count)) return NULL;
  for (cl_uint p = 0; p < platform_count && p < MAX_PLATFORMS; p++) {
    if (clGetDeviceIDs(platforms[p], CL_DEVICE_TYPE_ALL, MAX_DEVICES, devices, &count)) continue;
    for (cl_uint n = 0; n < count && n < MAX_DEVICES; n++) {
      cl_device_type type = 0;
      clGetDeviceInfo(devices[n], CL_DEVICE_TYPE, sizeof type, &type, NULL);
      int rank = 2 * is_named(devices[n], DEVICE_NAME) + !!(type & CL_DEVICE_TYPE_GPU);
      if (rank > best_rank && is_named(devices[n], part)) best = devices[n], best_rank = rank;
    }
  }
  return best;
}

static void build(Instance *self, uint32_t number) {
  const Kernel *kernel = &kernels[number];
  /* The width of subgroups and the rounding of half are known for one device only. */
  bool is_own = is_named(self->device, DEVICE_NAME);
  if (kernel->has_shuffles && !is_own) {
    fail(self, SNUGGRAD_UNSUPPORTED, "The kernels use the subgroups of " DEVICE_NAME ".");
    return;
  }
  cl_device_fp_config floats = 0;
  char version[256] = "", options[256];
  clGetDeviceInfo(self->device, CL_DEVICE_SINGLE_FP_CONFIG, sizeof floats, &floats, NULL);
  clGetDeviceInfo(self->device, CL_DEVICE_VERSION, sizeof version - 1, version, NULL);
  snprintf(
      options, sizeof options, "%s %s %s %s",
      floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT ? "-cl-fp32-correctly-rounded-divide-sqrt" : "",
      !kernel->has_shuffles ? ""
      : version[7] == '2'   ? "-cl-std=CL2.0"
                            : "-cl-std=CL3.0",
      kernel->has_shuffles ? "-cl-uniform-work-group-size" : "", is_own ? HALF_OPTION : "");
  cl_int code;
  const char *text = kernel->text;
  cl_program program = clCreateProgramWithSource(self->context, 1, &text, NULL, &code);
  if (!check(self, code, "take a kernel's source")) return;
  self->programs[number] = program;
  if ((code = clBuildProgram(program, 1, &self->device, options, NULL, NULL))) {
    size_t room = sizeof driver_message;
    size_t used = (size_t)snprintf(driver_message, room, "OpenCL refused %.200s: error %d. ",
                                   kernel->name, code);
    clGetProgramBuildInfo(program, self->device, CL_PROGRAM_BUILD_LOG, room - used,
                          driver_message + used, NULL);
    fail(self, SNUGGRAD_UNSUPPORTED, driver_message);
  }
}

static void make_kernel(Instance *self, uint32_t step) {
  const Kernel *kernel = &kernels[steps[step].kernel];
  cl_int code;
  cl_kernel own = self->kernels[step] =
      clCreateKernel(self->programs[steps[step].kernel], kernel->name, &code);
  if (!check(self, code, "make a kernel")) return;
  size_t allowed = 0, threads = 1;
  cl_ulong local = 0, room = 0;
  for (cl_uint axis = 0; axis < kernel->axes; axis++) threads *= kernel->group[axis];
  clGetKernelWorkGroupInfo(own, self->device, CL_KERNEL_WORK_GROUP_SIZE, sizeof allowed, &allowed,
                           NULL);
  clGetKernelWorkGroupInfo(own, self->device, CL_KERNEL_LOCAL_MEM_SIZE, sizeof local, &local, NULL);
  clGetDeviceInfo(self->device, CL_DEVICE_LOCAL_MEM_SIZE, sizeof room, &room, NULL);
  if (threads > allowed || local > room)
    fail(self, SNUGGRAD_UNSUPPORTED,
         "A kernel needs more threads or local memory than the device has. Export for this one.");
}

/* `data` must stay as it is until `finish`. */
static void put(Instance *self, uint32_t block, const void *data, size_t bytes) {
  if (is_well(self) && bytes)
    check(self,
          clEnqueueWriteBuffer(self->queue, self->blocks[block], CL_FALSE, 0, bytes, data, 0, NULL,
                               NULL),
          "write to the device");
}

static void get(Instance *self, uint32_t block, size_t offset, void *data, size_t bytes) {
  if (is_well(self) && bytes)
    check(self,
          clEnqueueReadBuffer(self->queue, self->blocks[block], CL_TRUE, offset, bytes, data, 0,
                              NULL, NULL),
          "read from the device");
}

static void clear(Instance *self, uint32_t block) {
  static const char zero = 0;
  if (is_well(self) && blocks[block].bytes)
    check(self,
          clEnqueueFillBuffer(self->queue, self->blocks[block], &zero, 1, 0, blocks[block].bytes, 0,
                              NULL, NULL),
          "fill a buffer");
}

static void finish(Instance *self) { check(self, clFinish(self->queue), "finish its work"); }

/* Every block is written, since some drivers allocate only at the first use. */
static void allocate(Instance *self, uint32_t number, const char *weights) {
  const Block *block = &blocks[number];
  cl_int code;
  if (block->kind == IMAGE) {
    static const float zeros[4];
    static const size_t origin[3], texel[3] = {1, 1, 1};
    cl_image_format format = {CL_RGBA, block->channel_bytes == 2 ? CL_HALF_FLOAT : CL_FLOAT};
    cl_image_desc shape = {.image_type = CL_MEM_OBJECT_IMAGE2D,
                           .image_width = block->width,
                           .image_height = block->height};
    self->blocks[number] =
        clCreateImage(self->context, CL_MEM_READ_WRITE, &format, &shape, NULL, &code);
    if (check(self, code, "make an image"))
      check(self,
            clEnqueueFillImage(self->queue, self->blocks[number], zeros, origin, texel, 0, NULL,
                               NULL),
            "fill an image");
    return;
  }
  self->blocks[number] = clCreateBuffer(self->context, CL_MEM_READ_WRITE,
                                        block->bytes ? block->bytes : 1, NULL, &code);
  check(self, code, "make a buffer");
  if (block->stored_at) put(self, number, weights + block->stored_at, block->bytes);
  else clear(self, number);
}

static void open_device(Instance *self, const snuggrad_options *options, const char *weights) {
  cl_int code;
  if (!(self->device = find_device(options->device ? options->device : ""))) {
    fail(self, SNUGGRAD_UNSUPPORTED,
         options->device ? "No OpenCL device has that name."
                         : "There is no OpenCL device. Install its driver.");
    return;
  }
  self->context = clCreateContext(NULL, 1, &self->device, NULL, NULL, &code);
  if (!check(self, code, "open the device")) return;
  self->queue = clCreateCommandQueue(self->context, self->device, 0, &code);
  if (!check(self, code, "make a queue")) return;
  for (uint32_t n = 0; n != KERNELS && is_well(self); n++) build(self, n);
  for (uint32_t n = 0; n != STEPS && is_well(self); n++) make_kernel(self, n);
  for (uint32_t n = 0; n != BLOCKS && is_well(self); n++) allocate(self, n, weights);
  finish(self);
}

static void close_device(Instance *self) {
  for (uint32_t n = 0; n != STEPS; n++)
    if (self->kernels[n]) clReleaseKernel(self->kernels[n]);
  for (uint32_t n = 0; n != KERNELS; n++)
    if (self->programs[n]) clReleaseProgram(self->programs[n]);
  for (uint32_t n = 0; n != BLOCKS; n++)
    if (self->blocks[n]) clReleaseMemObject(self->blocks[n]);
  if (self->queue) clReleaseCommandQueue(self->queue);
  if (self->context) clReleaseContext(self->context);
}

static void attach(Instance *self, const Buffer *buffer) {
  if (buffer->access != OUT) put(self, buffer->block, buffer->data, buffer->bytes);
}

static void detach(Instance *self, const Buffer *buffer) {
  if (buffer->access != IN) get(self, buffer->block, 0, buffer->data, buffer->bytes);
}

/* A kernel takes each argument as a block and an offset. */
static void bind_steps(Instance *self, uint32_t first, uint32_t count, const int64_t *shifts) {
  for (uint32_t step = first; step < first + count && is_well(self); step++) {
    cl_uint index = 0;
    for (uint32_t n = steps[step].first_argument; n < steps[step + 1].first_argument;
         n++, index += 2) {
      cl_ulong offset = (cl_ulong)(arguments[n].offset + shifts[arguments[n].shift]);
      if (!self->is_bound[step])
        check(self,
              clSetKernelArg(self->kernels[step], index, sizeof(cl_mem),
                             &self->blocks[arguments[n].block]),
              "set an argument");
      if (!self->is_bound[step] || offset != self->offsets[n])
        check(self, clSetKernelArg(self->kernels[step], index + 1, sizeof offset, &offset),
              "set an argument");
      self->offsets[n] = offset;
    }
    self->is_bound[step] = true;
  }
}

MAYBE_UNUSED static void launch(Instance *self, uint32_t first, uint32_t count, int64_t times) {
  for (; times > 0 && is_well(self); times--)
    for (uint32_t step = first; step < first + count && is_well(self); step++) {
      const Kernel *kernel = &kernels[steps[step].kernel];
      const size_t *group = kernel->group[0] ? kernel->group : NULL;
      check(self,
            clEnqueueNDRangeKernel(self->queue, self->kernels[step], kernel->axes, NULL,
                                   kernel->grid, group, 0, NULL, NULL),
            "launch a kernel");
      if (++self->unflushed % FLUSH_EVERY == 0)
        clFlush(self->queue); /* or a driver need not start */
    }
}

/* For the copy of a weight into an image. */
MAYBE_UNUSED static void launch_once(Instance *self, uint32_t step) {
  if (self->has_run[step]) return;
  launch(self, step, 1, 1);
  self->has_run[step] = is_well(self);
}
