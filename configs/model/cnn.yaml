name: cnn
