"""Export a model's EMA generator to one file, whose suffix selects the format.

examples:
  python -m launch.export --model=runs/demo --out=demo.safetensors
  python -m launch.export --model=demo --out=demo.stablehlo
  python -m launch.export --model=runs/ffhq --out=ffhq_256.pt

formats:
  .safetensors   the weights and config, which every command accepts as --model
  .stablehlo     a function with embedded weights, which runs without this project
  .pt, .pth      an upstream PyTorch checkpoint of GIRAFFE HD or OASIS
"""

from launch.cli import command, model_flags


def main(argv: list[str] | None = None) -> None:
    parser = command.Parser("export", __doc__)
    model_flags.add_flags(parser)
    parser.add_argument("--out", required=True, help="a .safetensors, .stablehlo, .pt or .pth file")
    command.add_overwrite_flag(parser)
    flags = parser.parse_args(argv)

    from gan_core.checkpoint.model_io import EXPORT_SUFFIXES
    from gan_core.outputs.output_files import check_output_file
    from gan_core.storage.paths import get_file_size

    inputs = command.get_input_files(flags, "model", "generator")
    output_path = check_output_file(
        flags.out, EXPORT_SUFFIXES, overwrite=flags.overwrite, inputs=inputs
    )
    model_flags.load(flags).export(output_path)
    print(f"Wrote {output_path} ({get_file_size(output_path) / 1e6:.1f} MB)")


if __name__ == "__main__":
    command.run(main)
