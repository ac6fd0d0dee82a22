channels:
- conda-forge
dependencies:
- python=3.13.0
- pip<=26.3.1
- pip:
  - mlflow==3.19.0
  - torch==2.14.1
  - numpy==2.6.0
name: mlflow-env
