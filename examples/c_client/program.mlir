// x * y + x
module @example {
  func.func public @main(%x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> {
    %product = stablehlo.multiply %x, %y : tensor<4xf32>
    %sum = stablehlo.add %product, %x : tensor<4xf32>
    return %sum : tensor<4xf32>
  }
}
