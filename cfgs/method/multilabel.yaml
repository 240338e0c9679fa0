# @package _global_
method:
  name: multilabel
  columns:
    text: {names: [sentence, sentence1, premise, content, document, comment_text, review]}
    text_pair: {names: [sentence2, hypothesis], optional: true}
    label: {names: [labels, tags, categories, classes, topics, cats], type: set, several: true, answer: true}
  architectures: [ForSequenceClassification/multi_label_classification, SEQ_CLS/multi_label_classification]
  model: multi_label_classification
  encoder: hftrain.methods.multilabel.MultilabelEncoder
  full_learning_rate: 5e-5
  adapter_learning_rate: 5e-4
trainer:
  _target_: hftrain.methods.multilabel.MultilabelTrainer
  threshold: null  # The least probability of a predicted label: 0.5, or what a saved model was trained with.
  balance: null  # A label's positives weigh (negatives / positives) ** balance: 0.4, where their rates are known.
