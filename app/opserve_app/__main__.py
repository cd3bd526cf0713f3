from opserve_app.cli.commands import main

main()
