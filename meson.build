project(
  'llamacy',
  'c',
  version: run_command(
    'python3', '-c',
    'import sys; print(open(sys.argv[1]).read().split("__version__ = ")[1].split(chr(34))[1])',
    files('src/llamacy/__init__.py'),
    check: true,
  ).stdout().strip(),
  meson_version: '>=1.3',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=release'],
)

subdir('csrc')

if get_option('python')
  add_languages('cython', native: false)
  python = import('python').find_installation(pure: false)
  subdir('src/llamacy/_native')
  # An editable install leaves bytecode in the checkout, and meson's exclusions take no patterns.
  left_out = ['_native', '__pycache__']
  packages = [
    '_support', 'architectures', 'chat', 'cli', 'engine', 'formats', 'gguf', 'integrations',
    'modeling', 'runtime', 'selftest', 'server', 'tasks', 'tensor', 'tokenizer', 'training',
  ]
  foreach package : packages
    left_out += package / '__pycache__'
  endforeach
  install_subdir('src/llamacy', install_dir: python.get_install_dir(), exclude_directories: left_out)
else
  executable(
    'checksums',
    'tests/native/checksums.c',
    c_args: engine_args,
    include_directories: engine_includes,
    dependencies: engine,
  )
endif
