# The shapes demo with two seeds and three views, for tests and the soak. Edits of params.yaml do not reach them.
compute:
  device: cpu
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
        hidden: [64]
      epochs: 40
      batch_size: 60
      learning_rate: 0.01
      schedule: constant
    student:
      architecture: mlp
      hidden: [16]
    baseline_student:
      subsets: [labeled]
      loss: {labels: 1}
      steps: 10
      batch_size: 60
      learning_rate: 0.01
      schedule: constant
    supervised_student:
      subsets: [labeled]
      loss: {labels: 1}
      steps: 10
      batch_size: 60
      learning_rate: 0.01
      schedule: constant
    score:
      views: 3
      augment: {shift: 0.5}
      teacher_layer: features
    distill_kl:
      subsets: [unlabeled]
      loss: {responses: 1}
      start: fresh
      steps: 10
      batch_size: 60
      learning_rate: 0.01
      schedule: constant
      temperature: 3.0
      direction: forward
    distill_hybrid:
      subsets: [unlabeled]
      loss: {responses: 1, features: 1}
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
