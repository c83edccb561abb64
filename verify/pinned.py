"""Expected hashes. They belong to version 1 of the arithmetic: if one changes, every stored hash has broken."""

PINNED = {
    "embed": "94e2bd0becf2570597639267a5e8c02b5f19dee4a35b1ed529eb176a1744abc1",
    "sparse product": "d68c63d6ee5150b67296334bb0d4b751c8f7c45140633704d06d2da1f37e4057",
    "sparse product, 8 bits": "5ddf6a38f85e165745e838442284c3126e8abeb3c7468cf9861aea6a8e607543",
    "dense product": "564e3727d2eb3e3ffc26d531d3fd8061157d5ce157b65f5a598dea9f6f319e1d",
    "dense product, 8 bits": "c31b6b00d8629f524d9487fe00221cb44b9028996459cab4e83d4313734dfc68",
    "embed, low bits": "db329ec1b31d157099fb5f70828bf2dafba0f4a9196a4615ae459eedcbeae4fd",
    "product, low bits": "e4c8cbaa4143dbf88f87a4c1bc8c94db5fc392bd174ba196ca00bd11f74200ff",
    "embed, others' codes": "cfb14d76c1732ac55976726a2bc08f00f006823c80ba63622ab929e1b1a63c09",
    "product, others' codes": "3673087f696e5f3ec1101633486575ca720a060eecb850ca111df92e9f6c81ba",
    "sparse product, FP8": "7aa76e403863657915ea1c5ca7a59ba5a4da8ddf9b1514f44e18dc33d8835653",
    "norm": "9b989cecead3b20309983b1446ac70f8ab2ff08209fb7cbce75585cfd70dd179",
    "norm of each head": "a5868bb4554226d9d568159e09d33a0510f6481258cad73c96b06bceabeaac01",
    "rotary": "c3f9cf52cf293ccc7967c495c70920fb139cdd45cdc89a3fe6fc41f7a634a70d",
    "rotate": "fa87ea679f0d9c2bcdfa3805d0ce3f85daf101800268990b1296d6878a08999c",
    "gate": "3ef4d2966bd188c56eb2b7a58ed3f8f43eca92f7d925cc98ddb80b7e9dffb75e",
    "add": "9c02bdd3b7a50ea47cbc8ffa798d8f8f32edaddeb2199f76d4c76390a1c70907",
    "attend": "8d276a6965e156c2811be9eac964691549ae0bedda62faa6269b2b14ba4abe1a",
    "sampling": "08f93b44dab6a2e16c36e03779d48ac16e8fb46a31ce5cd1b31f33acb70aa042",
    "model weights": "687798d40ae5e6a5b2f97a854eef2a7c0d39a0da2839eb66c339b800a98546df",
    "model logits": "63c6e93246ba8fc6bacf275982f39887751cbf6cd4a6b38fdbe73893c29dbabb",
}
DEMO_OUTPUT = "298b5dc6e51d5295cf0720ba3a7eee7861810b97961a2f3a9acf7633bb746aa0"
