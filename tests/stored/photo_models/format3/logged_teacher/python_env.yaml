python: 3.13.0
build_dependencies:
- pip==26.3.1
- setuptools==84.2.1
- wheel
dependencies:
- -r requirements.txt
