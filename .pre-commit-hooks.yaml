- id: ckpttool-validate
  name: ckpttool validate
  description: Fail on checkpoint files that are damaged or hold NaN or Inf.
  entry: ckpttool validate
  language: python
  files: '(\.(safetensors|pt|pth|pth\.tar|ckpt|keras|weights\.h5|nnp)|(^|/)(pytorch_model|adapter_model|diffusion_pytorch_model)[^/]*\.bin|\.(safetensors|bin)\.index\.json)$'
  # Training state that holds no tensors, and so is no checkpoint by itself.
  exclude: '(^|/)((lr_)?scheduler|scaler)\.pt$|(^|/)[^/]*\.scheduler\.pth$'
  require_serial: true
