here = meson.current_source_dir()
python.extension_module(
  '_native',
  'module.pyx',
  cython_args: ['--module-name', 'llamacy._native', '-I', here, '-I', here / '..' / 'include'],
  include_directories: include_directories('../include'),
  dependencies: engine,
  subdir: 'llamacy',
  install: true,
)
