//! `--controllers`.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Controller {
    Services,
    Routes,
    CloudNode,
    WindowsNode,
    NodeLifecycle,
    NodeIpam,
}

/// One entry of the list.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    All,
    On(Controller),
    Off(Controller),
    Blank,
}

pub fn parse(entry: &str) -> Result<Choice, &'static str> {
    let named = |name| match name {
        "service-lb-controller" | "service" => Ok(Controller::Services),
        "node-route-controller" | "route" => Ok(Controller::Routes),
        "cloud-node-controller" | "cloud-node" => Ok(Controller::CloudNode),
        "cloud-node-lifecycle-controller" | "cloud-node-lifecycle" => Ok(Controller::NodeLifecycle),
        "windows-node" => Ok(Controller::WindowsNode),
        "node-ipam" => Ok(Controller::NodeIpam),
        _ => Err(
            "the controllers are service, route, cloud-node, windows-node, cloud-node-lifecycle and node-ipam",
        ),
    };
    match entry {
        "" => Ok(Choice::Blank),
        "*" => Ok(Choice::All),
        _ => entry
            .strip_prefix('-')
            .map_or_else(|| named(entry).map(Choice::On), |name| named(name).map(Choice::Off)),
    }
}

/// The first entry that names the controller decides. With none, `*` does.
pub fn is_on(choices: &[Choice], controller: Controller) -> bool {
    let first = choices
        .iter()
        .find(|choice| [Choice::On(controller), Choice::Off(controller)].contains(choice));
    first.map_or(choices.contains(&Choice::All), |choice| *choice == Choice::On(controller))
}
