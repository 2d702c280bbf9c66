"""The table of the `trapd fleet` commands."""

from trapd.cli.lazy_group import LazyCommand

FLEET_COMMANDS: list[LazyCommand] = [
    LazyCommand(
        "key",
        "trapd.cli.fleet_key:print_key",
        "Print the public key for the stations' configs. The first call creates the office's key.",
    ),
    LazyCommand(
        "status",
        "trapd.cli.fleet_status:show_status",
        "Show each station's model and settings, and the progress of deployments.",
    ),
    LazyCommand("set", "trapd.cli.fleet_set:set_settings", "Change stations' thresholds or schedule."),
    LazyCommand(
        "adapt",
        "trapd.cli.fleet_adapt:adapt_fleet",
        "Refit the classifier's heads to every station's reviews, and compare it with the model in use.",
    ),
    LazyCommand(
        "evaluate",
        "trapd.cli.fleet_adapt:evaluate_model",
        "Compare a model with the one in use, on the nights that were not exported for training.",
    ),
    LazyCommand(
        "export",
        "trapd.cli.fleet_export:export_fleet_dataset",
        "Write every station's reviews as a COCO data set, for `trapd-train fit --from`.",
    ),
    LazyCommand(
        "deploy",
        "trapd.cli.fleet_deploy:deploy_model",
        "Send a model to a few stations, and then to the rest unless those reject it or their counts jump.",
    ),
    LazyCommand(
        "rollback", "trapd.cli.fleet_deploy:roll_back_stations", "Return stations to their previous model."
    ),
]
