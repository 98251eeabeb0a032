nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
if not nvcc.found()
  subdir_done()
endif
# nvcc knows where its toolkit is, even when it is called through a link. Debian's names no headers,
# which are where the compiler looks anyway.
probe = run_command(nvcc, '--dryrun', '-c', '-x', 'cu', '/dev/null', check: true).stderr()
cuda_programs = probe.split('#$ _HERE_=')[1].split('\n')[0]
cuda_includes = '#$ INCLUDES="' in probe ? probe.split('#$ INCLUDES="')[1].split('"')[0] : []

newest = 0
targets = []
foreach architecture : get_option('nvidia_targets')
  targets += '-gencode=arch=compute_@0@,code=sm_@0@'.format(architecture)
  newest = architecture.to_int() > newest ? architecture.to_int() : newest
endforeach
# Later GPUs compile this for themselves.
targets += '-gencode=arch=compute_@0@,code=compute_@0@'.format(newest)

fatbin = custom_target(
  input: 'kernels.cu',
  output: 'kernels.fatbin',
  depfile: 'kernels.d',
  command: [
    nvcc, '-fatbin', '-std=c++17', '--threads=0', '-Xfatbin=-compress-all', targets,
    '-Xptxas=--warn-on-spills,--warn-on-local-memory-usage',
    get_option('werror') ? ['--Werror=all-warnings', '-Xptxas=--warning-as-error'] : [],
    kernel_includes, '-I' + meson.current_source_dir(),
    '-MD', '-MF', '@DEPFILE@', '@INPUT@', '-o', '@OUTPUT@',
  ],
)
image = custom_target(
  input: fatbin,
  output: 'kernels_image.h',
  capture: true,
  command: [
    find_program(cuda_programs / 'bin2c', 'bin2c'),
    '--static', '--const', '--type', 'longlong', '--name', 'kernels_image', '@INPUT@',
  ],
)
platform_libraries += static_library(
  'cuda_platform',
  ['cuda.c', image],
  c_args: [engine_args, cuda_includes, '-DLC_NEWEST_ARCHITECTURE=@0@'.format(newest)],
  include_directories: engine_includes,
  gnu_symbol_visibility: 'hidden',
)
platform_args += '-DLC_HAVE_CUDA'
