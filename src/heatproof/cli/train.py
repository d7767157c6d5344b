from dataclasses import replace

from heatproof.cli import options as o


@o.with_subject
def train(
    subject: o.Subject,
    limit: o.Limit = None,
    recipe: o.Recipe = "auto",
    epochs: o.Epochs = None,
    lr: o.Rate = None,
    mirror: o.Mirror = None,
    out: o.Out = None,
    overwrite: o.Overwrite = False,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    batch_size: o.BatchSize = None,
) -> None:
    """Train a clean model: from scratch, or onward from --weights. The same command resumes a killed run."""
    from heatproof.cli.terminal import conclude, progress_bar
    from heatproof.models.loading import load
    from heatproof.models.saving import save
    from heatproof.runs.folder import staged, workdir, write_files
    from heatproof.training.train import run_training

    subject = replace(subject, model=subject.model or (subject.data and "resnet20"))
    subject.require_both()
    name = subject.model or "small-cnn"
    overrides = subject.overrides()
    out = o.out_folder(out, "train")
    with staged(out, "train", overwrite, subject.files) as folder, progress_bar() as progress:
        trained = run_training(
            load(name, subject.weights) if subject.weights else name,
            subject.data or "example",
            recipe=recipe,
            epochs=epochs,
            lr=lr,
            batch_size=batch_size,
            mirror=mirror,
            limit=limit,
            seed=seed,
            device=device,
            workdir=workdir(folder),
            progress=progress,
            **overrides,
        )
        save(trained.model, folder / "model.safetensors")
        write_files(trained.record, folder)
    conclude(trained.record.to_dict(), out)
    print(f"Model: {out / 'model.safetensors'}")
