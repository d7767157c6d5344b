from heatproof.cli.options import Output, Subject, with_settings
from heatproof.settings.train import TrainSettings


@with_settings
def train(subject: Subject, settings: TrainSettings, output: Output) -> None:
    """Fine-tune a pretrained model, or train one from scratch. The same command resumes a killed run."""
    from heatproof.cli.terminal import conclude, progress_bar, with_command
    from heatproof.data.sources import has_splits
    from heatproof.models.loading import load
    from heatproof.models.saving import save
    from heatproof.runs.folder import staged, workdir, write_files
    from heatproof.training.train import run_training

    subject = subject.model_copy(update={"model": subject.model or (subject.data and "resnet20")})
    subject.require_both()
    name, options, out = subject.model or "small-cnn", settings.given() | subject.overrides(), output.folder("train")
    with staged(out, "train", output.overwrite, subject.files) as folder, progress_bar() as progress:
        start = load(name, subject.weights) if subject.weights else name
        data = subject.data or "example"
        options |= {"test_data": data if has_splits(data) else None, "workdir": workdir(folder), "progress": progress}
        trained = run_training(start, data, **options)
        save(trained.model, folder / "model.safetensors")
        write_files(with_command(trained.record), folder)
    conclude(trained.record.results, out)
    print(f"Model: {out / 'model.safetensors'}")
