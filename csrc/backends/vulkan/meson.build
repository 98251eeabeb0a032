glslc = find_program('glslc', required: get_option('vulkan'))
if not glslc.found() or not cc.has_header('vulkan/vulkan_core.h', required: get_option('vulkan'))
  subdir_done()
endif

# Each X(name, kind) of LC_DEVICE_KERNELS.
listed = import('fs').read('../device/kernels/arguments.h').split('#define LC_DEVICE_KERNELS(X)')[1]
shaders = []
arrays = ''
foreach entry : listed.split('\n\n')[0].split('X(')
  if not entry.contains(',')
    continue
  endif
  name = entry.split(',')[0]
  source = configure_file(
    input: 'kernel.comp.in',
    output: name + '.comp',
    configuration: {'name': name, 'kind': entry.split(', ')[1].split(')')[0]},
  )
  shaders += custom_target(
    input: source,
    output: name + '.inc',
    depfile: name + '.d',
    command: [
      glslc, '-O', '--target-env=vulkan1.2', '-mfmt=c', get_option('werror') ? '-Werror' : [],
      kernel_includes, '-I' + meson.current_source_dir(),
      '-MD', '-MF', '@DEPFILE@', '@INPUT@', '-o', '@OUTPUT@',
    ],
  )
  arrays += 'static const uint32_t @0@_shader[] =\n#include "@0@.inc"\n;\n'.format(name)
endforeach
configure_file(input: 'shaders.h.in', output: 'shaders.h', configuration: {'arrays': arrays})

platform_libraries += static_library(
  'vulkan_platform',
  ['driver.c', 'vulkan.c', shaders],
  c_args: engine_args,
  include_directories: engine_includes,
  gnu_symbol_visibility: 'hidden',
)
platform_args += '-DLC_HAVE_VULKAN'
