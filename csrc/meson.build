cc = meson.get_compiler('c')
if cc.get_argument_syntax() != 'gcc'
  error('llamacy needs GCC or clang. On Windows, install LLVM and set CC=clang')
endif
is_windows = host_machine.system() == 'windows'
if is_windows and cc.get_id() == 'gcc'
  error('GCC misaligns AVX registers on the stack of Windows; set CC=clang')
endif
if host_machine.endian() != 'little'
  error('llamacy needs a little-endian processor')
endif

# The same bits everywhere: the compiler may not fuse or reorder float operations.
engine_args = ['-ffp-contract=off', '-fno-math-errno', '-fno-trapping-math', '-D_FILE_OFFSET_BITS=64']
# For a copy of a few cache lines GCC would use `rep movs`, which is slow to start.
engine_args += cc.get_supported_arguments('-mstringop-strategy=libcall')
if is_windows
  engine_args += '-D_CRT_SECURE_NO_WARNINGS'
endif
engine_includes = include_directories('.', 'include')

# Name: [folder, flags]. Each set is a library that exports one table, chosen at run time.
kernel_sets = {'scalar': ['scalar', []]}
if host_machine.cpu_family() == 'x86_64'
  avx2 = ['-mavx2', '-mfma', '-mf16c']
  avx512 = avx2 + ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl']
  kernel_sets += {
    'avx2': ['avx2', avx2],
    'avx512bw': ['avx512', avx512 + '-DLC_WITHOUT_VNNI'],
    'avx512': ['avx512', avx512 + '-mavx512vnni'],
  }
  if cc.has_argument('-mavxvnni')
    kernel_sets += {'avxvnni': ['avx2', avx2 + ['-mavxvnni', '-DLC_WITH_VNNI']]}
  endif
  if cc.has_header('simde/x86/avx512.h', required: get_option('emulation'))
    emulated = ['-DLC_EMULATE', '-I' + meson.project_source_root() / 'tests', '-O1', '-Wno-psabi']
    kernel_sets += {
      'emulated_avx512': ['avx512', avx2 + emulated],
      'emulated_avxvnni': ['avx2', avx2 + emulated + '-DLC_WITH_VNNI'],
    }
  endif
elif host_machine.cpu_family() == 'aarch64'
  kernel_sets += {'neon': ['neon', ['-march=armv8.2-a+dotprod']]}
  if cc.has_argument('-march=armv8.2-a+dotprod+i8mm')
    kernel_sets += {'i8mm': ['neon', ['-march=armv8.2-a+dotprod+i8mm', '-DLC_WITH_I8MM']]}
  endif
endif

fits = false
foreach name : get_option('kernels')
  fits = fits or name in kernel_sets
endforeach
if not fits
  error('-Dkernels must name one of: ' + ', '.join(kernel_sets.keys()))
endif

kernel_libraries = []
platform_args = []
foreach name, kernel_set : kernel_sets
  if name.replace('emulated_', '') not in get_option('kernels') + ['scalar']
    continue
  endif
  platform_args += '-DLC_HAVE_' + name.to_upper()
  kernel_libraries += static_library(
    'kernels_' + name,
    'backends/cpu/kernels' / kernel_set[0] / 'kernels.c',
    c_args: engine_args + kernel_set[1],
    include_directories: engine_includes,
    gnu_symbol_visibility: 'hidden',
  )
endforeach

kernel_includes = [
  '-I' + meson.current_source_dir(),
  '-I' + meson.current_source_dir() / 'backends' / 'device' / 'kernels',
]
platform_libraries = []
subdir('backends/cuda')
subdir('backends/vulkan')

system_libraries = is_windows ? [] : [
  dependency('threads'),
  cc.find_library('m', required: false),
  cc.find_library('dl', required: false),
]
engine = declare_dependency(
  include_directories: include_directories('include'),
  dependencies: system_libraries,
  link_with: static_library(
    'engine',
    files(
      'backend_interface/buffer.c',
      'backend_interface/event.c',
      'backend_interface/packing.c',
      'backend_interface/tensor.c',
      'backends/cpu/cpu.c',
      'backends/cpu/kernels/select.c',
      'backends/cpu/ops/attention.c',
      'backends/cpu/ops/expert_ffn.c',
      'backends/cpu/ops/expert_matmul.c',
      'backends/cpu/ops/expert_rows.c',
      'backends/cpu/ops/matmul.c',
      'backends/cpu/ops/multiplier.c',
      'backends/cpu/ops/recurrent.c',
      'backends/cpu/ops/route.c',
      'backends/cpu/ops/rowwise.c',
      'backends/cpu/training/attention_backward.c',
      'backends/cpu/training/experts.c',
      'backends/cpu/training/gradients.c',
      'backends/cpu/training/loss.c',
      'backends/cpu/training/operand.c',
      'backends/cpu/training/product.c',
      'backends/cpu/training/recurrent_backward.c',
      'backends/device/attention.c',
      'backends/device/device.c',
      'backends/device/memory.c',
      'backends/device/products.c',
      'backends/device/rowwise.c',
      'backends/device/run.c',
      'backends/device/stream.c',
      'backends/open.c',
      'base/file.c',
      'base/heap.c',
      'base/numbers.c',
      'base/object.c',
      is_windows ? 'base/os_windows.c' : 'base/os_posix.c',
      'base/pool.c',
      'base/slab.c',
      'base/status.c',
      'graph/graph.c',
      'graph/ops.c',
      'graph/plan.c',
      'graph/run.c',
      'graph/shapes.c',
      'quant/restore.c',
      'quant/round.c',
      'quant/types.c',
      'quant/unpack.c',
      'runtime/bandwidth.c',
      'runtime/context.c',
      'runtime/memory.c',
      'runtime/optimizer.c',
      'runtime/sampler.c',
      'runtime/scheduler.c',
      'runtime/step.c',
      'state/cache.c',
      'state/entries.c',
      'state/kv_edit.c',
      'state/kv_group.c',
      'state/kv_saved.c',
      'state/pages.c',
      'state/recurrent_group.c',
      'state/recurrent_saved.c',
      'state/saved.c',
      'state/table.c',
      'state/tokens.c',
      'state/view.c',
    ),
    c_args: engine_args + platform_args,
    include_directories: engine_includes,
    dependencies: system_libraries,
    link_with: kernel_libraries + platform_libraries,
    gnu_symbol_visibility: 'hidden',
  ),
)
