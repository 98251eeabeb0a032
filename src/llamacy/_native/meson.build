here = meson.current_source_dir()
# Meson does not pass its own werror on to Cython.
strictness = get_option('werror') ? ['-Werror'] : []
python.extension_module(
  '_native',
  'module.pyx',
  cython_args: [
    '--module-name', 'llamacy._native', '-I', here, '-I', here / '..' / 'include', strictness,
  ],
  include_directories: include_directories('../include'),
  dependencies: engine,
  subdir: 'llamacy',
  install: true,
)
