"""Write Ctrl-SIS's Tables A, B and C: find directions with all four methods, and evaluate them.

examples:
  python -m launch.tables --config=configs/ctrl_sis.py:demo --maps_per_class=10 --out=tables
  python -m launch.tables --generator=runs/oasis --generator=runs/spade --quality=fid,miou

Rerun the same command to resume. --config.NAME=VALUE overrides a config key of the searches.
"""

from pathlib import Path

from launch import evaluate
from launch import main as training
from launch.cli import command


def main(argv: list[str] | None = None) -> None:
    parser = command.Parser("tables", __doc__)
    add_flag = parser.add_argument
    add_flag("--generator", action="append", default=[], help="a MODEL (default: the config's)")
    add_flag(
        "--config", default="configs/ctrl_sis.py", help="for the searches (default: %(default)s)"
    )
    add_flag("--out", default="runs/tables", help="a directory, also for the searches' runs")
    add_flag(
        "--quality", default="fd_dinov2,miou_probe", help="metric columns (default: %(default)s)"
    )
    command.add_overwrite_flag(parser)
    evaluate.add_scoring_flags(parser)
    command.add_host_flags(parser)
    flags, overrides = parser.parse_known_args(argv)

    from ctrl_sis_jax import load
    from ctrl_sis_jax.evaluation import image_metrics, paper_tables
    from eval.metrics.report import NetworkLoader, parse_metric_names
    from gan_core.errors import require
    from gan_core.outputs.output_directories import OutputDirectory
    from gan_core.reporting.tables import format_markdown, format_table_files, write_tables
    from gan_core.runtime import distributed
    from gan_core.storage.paths import as_path
    from launch.cli.config_flags import read_config

    quality_metrics = parse_metric_names(flags.quality, image_metrics.IMAGE_METRICS)
    generator_paths = flags.generator or [read_config(flags.config, overrides)[1].get("generator")]
    require(all(generator_paths), "Name a generator with --generator=MODEL.")
    command.start_runtime(parser, flags)
    output_path = as_path(flags.out)
    networks = NetworkLoader.from_flags(flags.weights, flags.dinov2)
    # A constant key: the tables are reports, and are replaced whatever the other flags are.
    directory = OutputDirectory(output_path, "tables", flags.overwrite, request_key="tables")
    file_names = list(format_table_files(paper_tables.build_tables([], quality_metrics), {}))
    distributed.run_on_primary(lambda: directory.check(file_names))
    request = evaluate.create_request(flags, image_metrics.Request, quality_metrics)
    kinds = [load(path).title for path in generator_paths]
    titles = [
        kind if kinds.count(kind) == 1 else f"{kind} {index + 1}"
        for index, kind in enumerate(kinds)
    ]

    def run_search(run: Path, generator: str, method: str) -> None:
        search_flags = [f"--config.generator={generator}", f"--config.method={method}"]
        training.main([f"--config={flags.config}", f"--workdir={run}", *overrides, *search_flags])

    # Random directions need no training, so they reveal config, data or weights errors early.
    first_runs, evaluations = {}, {}
    for title, path in zip(titles, generator_paths, strict=True):
        first_runs[title] = paper_tables.run_first_search(
            output_path / command.normalize_name(title), path, run_search
        )
        evaluations[title] = image_metrics.Evaluation(
            load(first_runs[title]).settings, request, networks
        )
    networks.load("lpips")  # Load it now, so that missing weights fail before the long searches.
    results = []
    for title, first_run in first_runs.items():
        runs = paper_tables.run_remaining_searches(first_run, run_search)
        results.append(paper_tables.evaluate_generator(title, map(load, runs), evaluations[title]))
    result_tables = paper_tables.build_tables(results, quality_metrics)
    distributed.run_on_primary(
        lambda: write_tables(
            result_tables, {"protocol": paper_tables.collect_protocols(results)}, directory
        )
    )
    print(
        "",
        *map(format_markdown, result_tables[:-1]),
        f"Wrote tables.md, tables.json and CSV files to {output_path}",
        sep="\n",
    )


if __name__ == "__main__":
    command.run(main)
