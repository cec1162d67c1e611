# The default search, with sizes and epochs derived from the data, hardware and time.
# A configuration may replace this space. Setting one of these keys removes it from the search.
search:
  space:
    train.lr: {low: 1e-3, high: 6e-3, log: true}
    train.weight_decay: {low: 1e-4, high: 1e-1, log: true}
    model.dropout: {low: 0.0, high: 0.4}
    augment.strength: {low: 0.8, high: 1.8}
  starts:
    - {train.lr: 3e-3, train.weight_decay: 1e-2, model.dropout: 0.1, augment.strength: 1.0}
