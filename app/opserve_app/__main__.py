from opserve_app.cli import main

main()
