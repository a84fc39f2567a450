"""BERT-class encoders on ONNX Runtime, straight from their safetensors: no torch and no export."""
