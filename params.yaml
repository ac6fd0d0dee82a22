# Edit a value and run `dvc repro`: only what depends on it is rebuilt. docs/settings.md lists every key.

compute:
  device: auto # auto (CUDA, then MPS, then the CPU), cpu, cuda or mps
  precision: auto # auto (bf16 where the hardware has it), fp32 or bf16
  processes: 1 # on each machine; with more than one in all, stages train and score under torchrun
  nodes: 1 # machines

# One block for each data set. In it, any block with a `loss` is a student: copy one under a new name to add another.
# Students that are compared should see as many images: steps × batch_size.
datasets:
  shapes:
    seed: 0 # of the teacher, the views and the first student
    repeats: 20 # seeds for each student, paired across methods
    prepare:
      source: shapes
      seed: 0 # of the images
      train: 60 # labelled, and the same rows again without labels
      val: 120
      test: 3000
      noise: 0.4 # standard deviation, on pixels of 0 or 1
    teacher:
      model:
        architecture: mlp
        hidden: [64] # units in each hidden layer
      epochs: 40
      batch_size: 60
      learning_rate: 0.01
      schedule: constant # or one_cycle
    student: # the model of every student that has no `model` of its own
      architecture: mlp
      hidden: [16]
    baseline_student: # the hard-label student
      subsets: [labeled]
      loss: {labels: 1}
      steps: 10
      batch_size: 60
      learning_rate: 0.01
      schedule: constant
    supervised_student: # at this budget, the control is the hard-label student again
      subsets: [labeled]
      loss: {labels: 1}
      steps: 10
      batch_size: 60
      learning_rate: 0.01
      schedule: constant
    score:
      views: 1 # the plain images only
      teacher_layer: features # the input of the last linear layer, or a layer's name
    distill_kl:
      subsets: [unlabeled]
      loss: {responses: 1}
      start: fresh # the weights that the baseline started from; `baseline` takes those that it ended with
      steps: 10
      batch_size: 60
      learning_rate: 0.01
      schedule: constant
      temperature: 3.0 # softens both models' probabilities
      direction: forward # KL(teacher || student), or reverse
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
      alpha: 0.5 # loss = alpha * KL - (1 - alpha) * cosine
      student_layer: features
      projection_width: null # of the shared space; null is just above the wider of the two layers

  fashion:
    seed: 0
    repeats: 1 # 5 puts seed variance in the report's intervals, and takes five times as long for the students
    prepare:
      source: fashion_mnist
      seed: 0 # of the split
      labeled: 35000
      unlabeled: 20000
      val: 5000
    teacher:
      model:
        architecture: cnn
        channels: [32, 64, 128] # of each convolution
        pool_after: [1, 2] # the convolutions that halve the image
        hidden: [256]
        sqrt: true # take each pixel's square root, which brings out dark fabric
        mean: [0.3] # then subtract this
        std: [0.35] # and divide by this
      epochs: 28
      batch_size: 256
      optimizer: muon # for the convolutions, or adamw
      learning_rate: 0.01 # the peak of one cycle
      weight_decay: 0.2
      label_smoothing: 0.0
      augment: # the share of images that get each change
        flip: 0.5
        shift: 1.0 # by up to one pixel
        cutmix: 0.3 # paste in a patch of another image
    student: # the model of every student that has no `model` of its own
      architecture: mlp
      size: 22 # fewer pixels leave room for more hidden units
      hidden: [824]
      sqrt: true
      whiten: true # train on whitened pixels; folded into the first layer afterwards
      local: true # bias each hidden unit towards one patch; folded in too
    baseline_student: # trained far too little, on purpose
      subsets: [labeled]
      loss: {labels: 1}
      steps: 3
      batch_size: 32
      learning_rate: 0.002
      schedule: constant
    supervised_student:
      subsets: [labeled]
      loss: {labels: 1}
      steps: 4000
      batch_size: 1024
      learning_rate: 0.025
      weight_decay: 0.15
      label_smoothing: 0.0
      augment:
        flip: 0.1
        warp: 0.9 # zoom, turn, shear and move
        warp_strength: 0.06
    score:
      views: 32 # of each unlabelled image; the first is plain
      labeled_views: 16
      augment:
        flip: 0.25
        warp: 1.0
        warp_strength: 0.06
      teacher_layer: features
      max_gigabytes: 8 # above this nothing is stored, and the teacher scores fresh views during distillation
    distill_kl:
      subsets: [unlabeled]
      loss: {responses: 1}
      start: baseline
      steps: 4000
      batch_size: 1024
      learning_rate: 0.04
      weight_decay: 0.06
      response_loss: kl # or dist
      temperature: 1.5
      direction: forward
      standardize: false # compare z-scores of the logits
    distill_hybrid:
      subsets: [unlabeled]
      loss: {responses: 1, features: 1}
      start: baseline
      steps: 4000
      batch_size: 1024
      learning_rate: 0.04
      weight_decay: 0.06
      response_loss: kl
      temperature: 1.5
      direction: forward
      standardize: false
      alpha: 0.5
      feature_loss: cosine # or fitnet, or rkd
      feature_stride: 8 # measure it on every eighth image of a batch, since its map costs more than the student
      student_layer: features
      projection_width: null
    distill_all: # every image, the teacher and the labels
      subsets: [labeled, unlabeled]
      loss: {labels: 0.5, responses: 1}
      steps: 8000
      batch_size: 512
      learning_rate: 0.025
      weight_decay: 0.04
      temperature: 1.5
