# Written by Stillhouse from params.yaml, and again when the stages change. Stages of your own are kept.
stages:
  check:
    cmd: exec sh run-stage.sh check
    always_changed: true
    outs:
    - .fingerprints:
        persist: true
  prepare:
    foreach:
      shapes: []
      fashion: []
    do:
      cmd: exec sh run-stage.sh prepare ${key}
      params:
      - datasets.${key}.prepare
      deps:
      - .fingerprints/${key}/prepare.json
      outs:
      - data/prepared/${key}/labeled/images.npy
      - data/prepared/${key}/unlabeled/images.npy
      - data/prepared/${key}/val/images.npy
      - data/prepared/${key}/test/images.npy
      - data/prepared/${key}/held_out/images.npy
      - data/prepared/${key}/labeled/labels.npy
      - data/prepared/${key}/labeled/families.npy
      - data/prepared/${key}/val/labels.npy
      - data/prepared/${key}/val/families.npy
      - data/prepared/${key}/test/labels.npy
      - data/prepared/${key}/test/families.npy
      - data/prepared/${key}/labeled/from_unlabeled_rows.npy
      - data/prepared/${key}/labeled/from_held_out_rows.npy
      - data/prepared/${key}/unlabeled/labeled_rows.npy
      - data/prepared/${key}/held_out/labeled_rows.npy
      - data/prepared/${key}/unlabeled/negative_rows.npy
      - data/prepared/${key}/held_out/negative_rows.npy
      - data/prepared/${key}/classes.json
      - data/prepared/${key}/split_off.json
      - outputs/${key}/prepare/samples.png
      - outputs/${key}/prepare/class_counts.csv
      - outputs/${key}/prepare/left_out.csv
      - outputs/${key}/prepare/files.csv
      - outputs/${key}/prepare/record.json
  teacher:
    foreach:
      shapes: []
      fashion: []
    do:
      cmd: exec sh run-stage.sh teacher ${key}
      params:
      - compute
      - datasets.${key}.seed
      - datasets.${key}.teacher
      deps:
      - .fingerprints/${key}/teacher.json
      - data/prepared/${key}/labeled
      - data/prepared/${key}/val
      - data/prepared/${key}/test
      - data/prepared/${key}/held_out
      - data/prepared/${key}/classes.json
      - data/prepared/${key}/split_off.json
      outs:
      - outputs/${key}/teacher/model.safetensors
      - outputs/${key}/teacher/logits.safetensors
      - outputs/${key}/teacher/record.json
      - outputs/${key}/teacher/backbones.safetensors
      - outputs/${key}/teacher/candidates.csv
      metrics:
      - outputs/${key}/teacher/metrics.json:
          cache: false
      plots:
      - outputs/${key}/teacher/history.csv:
          cache: false
          x: step
  score:
    foreach:
      shapes: []
      fashion: []
    do:
      cmd: exec sh run-stage.sh score ${key}
      params:
      - compute
      - datasets.${key}.seed
      - datasets.${key}.score
      deps:
      - .fingerprints/${key}/score.json
      - data/prepared/${key}/labeled
      - data/prepared/${key}/unlabeled
      - data/prepared/${key}/val
      - outputs/${key}/teacher/model.safetensors
      - outputs/${key}/teacher/backbones.safetensors
      outs:
      - outputs/${key}/score/images.npy
      - outputs/${key}/score/logits.npy
      - outputs/${key}/score/features.npy
      - outputs/${key}/score/labeled_images.npy
      - outputs/${key}/score/labeled_logits.npy
      - outputs/${key}/score/labeled_features.npy
      - outputs/${key}/score/labeled_labels.npy
      - outputs/${key}/score/sample_features.npy
      - outputs/${key}/score/val_features.npy
      - outputs/${key}/score/decisions.json
      - outputs/${key}/score/record.json
  baseline_student:
    foreach:
      shapes: []
      fashion: []
    do:
      cmd: exec sh run-stage.sh baseline_student ${key}
      params:
      - compute
      - datasets.${key}.seed
      - datasets.${key}.repeats
      - datasets.${key}.student
      - datasets.${key}.baseline_student
      deps:
      - .fingerprints/${key}/baseline_student.json
      - data/prepared/${key}/labeled
      - data/prepared/${key}/val
      - data/prepared/${key}/test
      - data/prepared/${key}/held_out
      - data/prepared/${key}/classes.json
      outs:
      - outputs/${key}/baseline_student/model.safetensors
      - outputs/${key}/baseline_student/logits.safetensors
      - outputs/${key}/baseline_student/starts.safetensors
      - outputs/${key}/baseline_student/record.json
      metrics:
      - outputs/${key}/baseline_student/metrics.json:
          cache: false
      plots:
      - outputs/${key}/baseline_student/history.csv:
          cache: false
          x: step
  supervised_student:
    foreach:
      shapes: []
      fashion: []
    do:
      cmd: exec sh run-stage.sh supervised_student ${key}
      params:
      - compute
      - datasets.${key}.seed
      - datasets.${key}.repeats
      - datasets.${key}.student
      - datasets.${key}.supervised_student
      deps:
      - .fingerprints/${key}/supervised_student.json
      - data/prepared/${key}/labeled
      - data/prepared/${key}/val
      - data/prepared/${key}/test
      - data/prepared/${key}/held_out
      - data/prepared/${key}/classes.json
      outs:
      - outputs/${key}/supervised_student/model.safetensors
      - outputs/${key}/supervised_student/logits.safetensors
      - outputs/${key}/supervised_student/starts.safetensors
      - outputs/${key}/supervised_student/record.json
      metrics:
      - outputs/${key}/supervised_student/metrics.json:
          cache: false
      plots:
      - outputs/${key}/supervised_student/history.csv:
          cache: false
          x: step
  distill_kl:
    foreach:
      shapes: []
      fashion: []
    do:
      cmd: exec sh run-stage.sh distill_kl ${key}
      params:
      - compute
      - datasets.${key}.seed
      - datasets.${key}.repeats
      - datasets.${key}.student
      - datasets.${key}.distill_kl
      - datasets.${key}.score
      deps:
      - .fingerprints/${key}/distill_kl.json
      - data/prepared/${key}/unlabeled
      - data/prepared/${key}/val
      - data/prepared/${key}/test
      - data/prepared/${key}/held_out
      - data/prepared/${key}/classes.json
      - outputs/${key}/teacher/model.safetensors
      - outputs/${key}/teacher/logits.safetensors
      - outputs/${key}/teacher/backbones.safetensors
      - outputs/${key}/score/images.npy
      - outputs/${key}/score/logits.npy
      - outputs/${key}/score/features.npy
      - outputs/${key}/score/sample_features.npy
      - outputs/${key}/score/val_features.npy
      - outputs/${key}/baseline_student/model.safetensors
      - outputs/${key}/baseline_student/starts.safetensors
      outs:
      - outputs/${key}/distill_kl/model.safetensors
      - outputs/${key}/distill_kl/logits.safetensors
      - outputs/${key}/distill_kl/starts.safetensors
      - outputs/${key}/distill_kl/record.json
      metrics:
      - outputs/${key}/distill_kl/metrics.json:
          cache: false
      plots:
      - outputs/${key}/distill_kl/history.csv:
          cache: false
          x: step
  distill_hybrid:
    foreach:
      shapes: []
      fashion: []
    do:
      cmd: exec sh run-stage.sh distill_hybrid ${key}
      params:
      - compute
      - datasets.${key}.seed
      - datasets.${key}.repeats
      - datasets.${key}.student
      - datasets.${key}.distill_hybrid
      - datasets.${key}.score
      deps:
      - .fingerprints/${key}/distill_hybrid.json
      - data/prepared/${key}/unlabeled
      - data/prepared/${key}/val
      - data/prepared/${key}/test
      - data/prepared/${key}/held_out
      - data/prepared/${key}/classes.json
      - outputs/${key}/teacher/model.safetensors
      - outputs/${key}/teacher/logits.safetensors
      - outputs/${key}/teacher/backbones.safetensors
      - outputs/${key}/score/images.npy
      - outputs/${key}/score/logits.npy
      - outputs/${key}/score/features.npy
      - outputs/${key}/score/sample_features.npy
      - outputs/${key}/score/val_features.npy
      - outputs/${key}/baseline_student/model.safetensors
      - outputs/${key}/baseline_student/starts.safetensors
      outs:
      - outputs/${key}/distill_hybrid/model.safetensors
      - outputs/${key}/distill_hybrid/logits.safetensors
      - outputs/${key}/distill_hybrid/starts.safetensors
      - outputs/${key}/distill_hybrid/record.json
      metrics:
      - outputs/${key}/distill_hybrid/metrics.json:
          cache: false
      plots:
      - outputs/${key}/distill_hybrid/history.csv:
          cache: false
          x: step
  export:
    foreach:
      shapes: [.fingerprints/shapes/export.json]
      fashion: [outputs/fashion/distill_all]
    do:
      cmd: exec sh run-stage.sh export ${key}
      deps:
      - .fingerprints/${key}/export.json
      - data/prepared/${key}/labeled
      - data/prepared/${key}/unlabeled
      - data/prepared/${key}/val
      - data/prepared/${key}/test
      - data/prepared/${key}/held_out
      - data/prepared/${key}/classes.json
      - outputs/${key}/teacher
      - outputs/${key}/baseline_student
      - outputs/${key}/supervised_student
      - outputs/${key}/distill_kl
      - outputs/${key}/distill_hybrid
      - ${item[0]}
      outs:
      - outputs/${key}/export/student.onnx
      - outputs/${key}/export/student.int8.onnx
      - outputs/${key}/export/metrics.json
      - outputs/${key}/export/speed.json
      - outputs/${key}/export/choice.json
      - outputs/${key}/export/record.json
  report:
    foreach:
      shapes: [.fingerprints/shapes/report.json]
      fashion: [outputs/fashion/distill_all]
    do:
      cmd: exec sh run-stage.sh report ${key}
      deps:
      - .fingerprints/${key}/report.json
      - data/prepared/${key}/labeled
      - data/prepared/${key}/unlabeled
      - data/prepared/${key}/val
      - data/prepared/${key}/test
      - data/prepared/${key}/held_out
      - data/prepared/${key}/classes.json
      - data/prepared/${key}/split_off.json
      - outputs/${key}/teacher
      - outputs/${key}/baseline_student
      - outputs/${key}/supervised_student
      - outputs/${key}/distill_kl
      - outputs/${key}/distill_hybrid
      - outputs/${key}/export
      - outputs/${key}/prepare/files.csv
      - outputs/${key}/score/logits.npy
      - outputs/${key}/score/features.npy
      - outputs/${key}/score/labeled_logits.npy
      - outputs/${key}/score/labeled_features.npy
      - outputs/${key}/score/val_features.npy
      - outputs/${key}/score/decisions.json
      - ${item[0]}
      outs:
      - outputs/${key}/report/answer.txt
      - outputs/${key}/report/index.html
      - outputs/${key}/report/without_photos.html
      - outputs/${key}/report/comparison.csv
      - outputs/${key}/report/differences.csv
      - outputs/${key}/report/recall.csv
      - outputs/${key}/report/class_metrics.csv
      - outputs/${key}/report/predictions.csv
      - outputs/${key}/report/mistakes.csv
      - outputs/${key}/report/label_next.csv
      - outputs/${key}/report/suspect_labels.csv
      - outputs/${key}/report/record.json
  distill_all:
    foreach:
      fashion: []
    do:
      cmd: exec sh run-stage.sh distill_all ${key}
      params:
      - compute
      - datasets.${key}.seed
      - datasets.${key}.repeats
      - datasets.${key}.student
      - datasets.${key}.distill_all
      - datasets.${key}.score
      deps:
      - .fingerprints/${key}/distill_all.json
      - data/prepared/${key}/labeled
      - data/prepared/${key}/unlabeled
      - data/prepared/${key}/val
      - data/prepared/${key}/test
      - data/prepared/${key}/held_out
      - data/prepared/${key}/classes.json
      - outputs/${key}/teacher/model.safetensors
      - outputs/${key}/teacher/logits.safetensors
      - outputs/${key}/teacher/backbones.safetensors
      - outputs/${key}/score/labeled_images.npy
      - outputs/${key}/score/labeled_logits.npy
      - outputs/${key}/score/labeled_features.npy
      - outputs/${key}/score/labeled_labels.npy
      - outputs/${key}/score/images.npy
      - outputs/${key}/score/logits.npy
      - outputs/${key}/score/features.npy
      - outputs/${key}/score/sample_features.npy
      - outputs/${key}/score/val_features.npy
      outs:
      - outputs/${key}/distill_all/model.safetensors
      - outputs/${key}/distill_all/logits.safetensors
      - outputs/${key}/distill_all/starts.safetensors
      - outputs/${key}/distill_all/record.json
      metrics:
      - outputs/${key}/distill_all/metrics.json:
          cache: false
      plots:
      - outputs/${key}/distill_all/history.csv:
          cache: false
          x: step
  publish:
    cmd: exec sh run-stage.sh publish
    always_changed: true
    deps:
    - outputs/shapes/report/record.json
    - outputs/fashion/report/record.json
