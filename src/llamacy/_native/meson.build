python.extension_module(
  '_native',
  'module.pyx',
  cython_args: ['--module-name', 'llamacy._native', '-I', meson.current_source_dir()],
  dependencies: engine,
  subdir: 'llamacy',
  install: true,
)
