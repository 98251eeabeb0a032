project(
  'llamacy',
  ['c', 'cython'],
  meson_version: '>=1.3',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=release'],
)

python = import('python').find_installation(pure: false)

subdir('csrc')
subdir('src/llamacy/_native')

install_subdir(
  'src/llamacy',
  install_dir: python.get_install_dir(),
  exclude_directories: ['_native', '__pycache__'],
)
