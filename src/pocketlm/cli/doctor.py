import pocketlm

from .shared import AsJson, print_fields, print_json


def doctor(as_json: AsJson = False) -> None:
    """Run each backend, and say why any does not work."""
    result = pocketlm.doctor()
    if as_json:
        print_json(result)
        return
    print_fields(result["versions"] | {key: result[key] for key in ("machine", "threads", "kernel_cache")})
    print()
    checks = result["backends"].items()
    print_fields(
        {name: f"{'runs' if check['runs'] else 'no  '}  {check['detail']}" for name, check in checks}
    )
