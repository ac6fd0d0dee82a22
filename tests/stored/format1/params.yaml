compute:
  device: auto
  precision: auto
  processes: 1
  nodes: 1
datasets:
  shapes:
    seed: 0
    repeats: 2
    prepare:
      source: shapes
      seed: 0
      train: 60
      val: 120
      test: 300
      noise: 0.4
    teacher:
      model:
        architecture: mlp
        hidden:
        - 64
      epochs: 40
      batch_size: 60
      learning_rate: 0.01
      schedule: constant
    student:
      architecture: mlp
      hidden:
      - 16
    baseline_student:
      steps: 10
      batch_size: 60
      learning_rate: 0.01
      schedule: constant
    supervised_student:
      steps: 10
      batch_size: 60
      learning_rate: 0.01
      schedule: constant
    score:
      views: 3
      augment:
        shift: 0.5
    distill_kl:
      start: fresh
      steps: 10
      batch_size: 60
      learning_rate: 0.01
      schedule: constant
      temperature: 3.0
      direction: forward
    distill_hybrid:
      start: fresh
      steps: 10
      batch_size: 60
      learning_rate: 0.01
      schedule: constant
      temperature: 3.0
      direction: forward
      alpha: 0.5
      student_layer: features
      projection_width: null
